"""A start on a provisioned node: nothing is changed, the node is only watched coming back."""

import contextlib
from dataclasses import replace

from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.config.model import secrets_of
from aks_node_agent.engine.events import GpusSeen, StateReached
from aks_node_agent.engine.retry import ONCE, Retry
from aks_node_agent.host.machine import Host
from aks_node_agent.phases import join, mig
from aks_node_agent.report.cluster import tell_cluster
from aks_node_agent.report.history import last_run
from aks_node_agent.report.reporter import Reporter
from aks_node_agent.report.status import describe_drift
from aks_node_agent.run.accepted import Assignment
from aks_node_agent.run.drift import claim_drift, look_at_gpus
from aks_node_agent.run.enforce import host_for
from aks_node_agent.run.rebuild import rebuild_failure

# It covers kubelet's own start, which at boot comes after the network's and containerd's.
_REGISTRATION = Retry(seconds=180, first_pause=0.5, longest_pause=2)


def audit(reporter: Reporter, assignment: Assignment, *, patient: bool) -> None:
    reporter.redact.learn(secrets_of(assignment.config))
    host, status = reporter.host, reporter.status
    if all(phase.state == "pending" for phase in status.phases) and (last := last_run(host)):
        status.phases, status.source = last.phases, last.source
    # Not the units: at boot they have yet to start.
    for each in claim_drift(host, units=False):
        host.warn(f"{describe_drift(each)}; `aks-node-agent apply` repairs it")
    outcome = StateReached("ready")
    if not assignment.config.pre_provision_only:
        gpu_fault = _gpu_fault(reporter, assignment)
        absence = _absence(host_for(host, assignment.config), _REGISTRATION if patient else ONCE)
        outcome = gpu_fault or absence or outcome
    still_absent = outcome.transient and status.will_retry
    if not still_absent and (outcome.state, outcome.error) != (status.state, status.error):
        reporter.emit(outcome)
        tell_cluster(host_for(host, assignment.config), reporter.status)


def _gpu_fault(reporter: Reporter, assignment: Assignment) -> StateReached | None:
    host = reporter.host
    with contextlib.suppress(Failure):  # the cards then show what is missing
        mig.wait_for_boot_unit(host.quiet)
    gpus, problems = look_at_gpus(host, assignment)
    reporter.emit(GpusSeen(gpus))
    if not problems:
        return None
    failure = rebuild_failure(host) or Failure(
        describe_drift(problems[0]),
        ExitCode.GPU_DRIVER_START if problems[0]["gpu"] is None else ExitCode.MIG_GPU_INSTANCE,
        hint="`aks-node-agent apply` tries again.",
    )
    return replace(StateReached.because("degraded", failure), transient=False)


def _absence(host: Host, retry: Retry) -> StateReached | None:
    try:
        retry.call(host.quiet, lambda: join.registered(host))
    except Failure as failure:
        return StateReached("degraded", 0, failure.cause, failure.hint, transient=True)
    return None
