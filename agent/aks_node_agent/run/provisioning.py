"""A run from the request to the verdict: refuse, propose, enforce, then promote or take back."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.config.model import NodeConfig, secrets_of
from aks_node_agent.engine.events import RunStarted, StateReached
from aks_node_agent.host.facts import Facts
from aks_node_agent.host.locks import locked
from aks_node_agent.host.machine import Host
from aks_node_agent.phases.order import PHASES
from aks_node_agent.report import verdict
from aks_node_agent.report.cluster import tell_cluster
from aks_node_agent.report.reporter import Reporter, Watcher
from aks_node_agent.report.timeline import forget_timeline
from aks_node_agent.run import accepted
from aks_node_agent.run.accepted import Assignment
from aks_node_agent.run.conclusion import conclude, explained
from aks_node_agent.run.drift import mend_ledger
from aks_node_agent.run.enforce import Enforcement, host_for, time_for_verdict
from aks_node_agent.run.hotfixes import hotfix_warnings
from aks_node_agent.run.identity import claim_machine, is_live, leave_captured_image_behind
from aks_node_agent.run.preview import protect_workloads
from aks_node_agent.run.request import Request, resolve

_LOCK_PATIENCE = 1200
_PHASE_NAMES = tuple(phase.name for phase in PHASES)
# A unit that a change broke is never worth waiting for, though its failure counts as transient.
_BROKEN_NODE = (ExitCode.UNIT_START, ExitCode.KUBELET_START)


@contextlib.contextmanager
def exclusively(
    host: Host, watcher: Watcher | None = None, *, wait: float = _LOCK_PATIENCE
) -> Iterator[Reporter]:
    """The run lock, and with it the right to report."""
    with locked(host, "run", wait=wait):
        yield Reporter(host, watcher)


def provision(reporter: Reporter, request: Request) -> StateReached:
    """Raises Failure for a request that is refused with nothing changed, not even the status."""
    warnings: list[str] = []
    host = replace(reporter.host.quiet, warn=warnings.append)
    leave_captured_image_behind(host)
    live = is_live(host)
    candidate = accepted.load(host, "candidate")
    retried = candidate and candidate.awaits_imds(host) and candidate.document == request.document
    fresh = not (live or (candidate and not retried) or accepted.load(host, "accepted"))
    try:
        with explained():
            assignment = resolve(host, request, reporter.redact)
            bounded = host_for(host, assignment.config)
            facts = Facts(bounded, assignment.instance)
            for phase in PHASES:
                phase.outline(assignment.config, facts)
            if live:
                protect_workloads(bounded, assignment, force=request.force)
    except Failure as failure:
        if not (fresh and request.document):
            failure.cause = reporter.redact(failure.cause)
            raise
        keep_for_retry(host, request, failure)
        return refuse(reporter, request.document.source, failure, warnings)
    return enforce(reporter, assignment, warnings, spent=reporter.seconds)


def keep_for_retry(host: Host, request: Request, failure: Failure) -> None:
    """A payload that was handed over lies nowhere that the daemon would look for it again."""
    with contextlib.suppress(OSError):  # the verdict comes first
        if request.document and not request.discovered and failure.code == ExitCode.IMDS:
            claim_machine(host)
            accepted.propose(host, Assignment(request.document, request.mig_layout))
        else:
            accepted.discard(host, "candidate")


def refuse(
    reporter: Reporter, source: str, failure: Failure, warnings: list[str] | None = None
) -> StateReached:
    """The verdict on a new node whose run cannot even begin."""
    claim_machine(reporter.host)
    _announce(reporter, source, warnings or [])
    outcome = StateReached.because("failed", failure)
    return conclude(reporter, outcome, verdict.COMPLETE, time_for_verdict(NodeConfig()))


def enforce(
    reporter: Reporter, assignment: Assignment, warnings: list[str], *, spent: float = 0
) -> StateReached:
    """Returns how the assignment fared, which after a roll-back is not the node's state."""
    host = reporter.host
    reporter.redact.learn(secrets_of(assignment.config))
    previous = accepted.load(host, "accepted")
    _announce(reporter, assignment.document.source, [*assignment.warnings, *warnings])
    marker = verdict.BASE_COMPLETE if assignment.config.pre_provision_only else verdict.COMPLETE
    resumed = accepted.is_unfinished(host)
    try:
        with explained():
            for text in hotfix_warnings(host, assignment.config):
                host.warn(text)
            rebooted = bool(claim_machine(host).reboots) and host.files.exists(marker)
            _begin(host, assignment, previous)
            promised = assignment == previous if previous else rebooted
            outcome = Enforcement(reporter, assignment, promised=promised, spent=spent).run()
            if outcome.state != "reboot-pending":
                accepted.promote(host)
    except KeyboardInterrupt:
        _withdraw(reporter, has_payload=bool(previous))
        raise
    except Failure as failure:
        outcome = StateReached.because("failed", failure)
        if previous and previous != assignment and _calls_for_roll_back(failure):
            cause = f"the change was rolled back (exit code {outcome.exit_code}): {failure.cause}"
            enforce(reporter, previous, [cause])
            return replace(outcome, error=reporter.redact(cause))
        if previous and failure.code == ExitCode.REBOOT_REQUIRED:
            outcome = replace(outcome, state="degraded")
    outcome = conclude(reporter, outcome, marker, time_for_verdict(assignment.config), resumed)
    if outcome.state != "reboot-pending":
        tell_cluster(host_for(host, assignment.config), reporter.status)
    return outcome


def _begin(host: Host, assignment: Assignment, previous: Assignment | None) -> None:
    """From here on, the next start finishes what a kill cuts short."""
    if previous:
        mend_ledger(host, previous)
    if not previous or previous.config.pre_provision_only:
        forget_timeline(host)
    if assignment == previous:
        accepted.discard(host, "candidate")
    else:
        accepted.propose(host, assignment)
    accepted.set_unfinished(host, True)


def _calls_for_roll_back(failure: Failure) -> bool:
    if failure.code == ExitCode.REBOOT_REQUIRED:
        return False  # the candidate takes effect when someone reboots
    return failure.code in _BROKEN_NODE or not failure.transient


def _announce(reporter: Reporter, source: str, warnings: list[str]) -> None:
    reporter.emit(RunStarted(source, _PHASE_NAMES))
    for text in warnings:
        reporter.host.warn(text)


def _withdraw(reporter: Reporter, *, has_payload: bool) -> None:
    accepted.discard(reporter.host, "candidate")
    accepted.set_unfinished(reporter.host, False)
    changed = "; ".join(reporter.changes) or "nothing"
    reporter.emit(
        StateReached(
            "degraded" if has_payload else "failed",
            130,
            f"interrupted, and the new payload withdrawn. Already changed: {changed}",
            "Run `aks-node-agent apply` to return to the accepted payload." if has_payload else "",
        )
    )
