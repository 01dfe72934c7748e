"""`status` and `wait`. Probes run them often, so what few calls need is imported late."""

import json
import math
import os
from dataclasses import replace

import click

from aks_node_agent.cli.output import (
    json_option,
    show,
    show_failure,
    show_json,
    show_progress,
    show_warning,
)
from aks_node_agent.cli.status_view import show_changes, show_section, show_status
from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.config.text import printable
from aks_node_agent.host import records
from aks_node_agent.host.machine import Host
from aks_node_agent.report.status import SETTLED, Status, full_json, read_job, read_status

_NOT_RUN = "the agent has not run since this machine booted"
# node-problem-detector's plugin protocol. It cuts the message at 80 bytes unless told otherwise.
_NO_PROBLEM, _PROBLEM, _UNKNOWN = 0, 1, 2
_LONGEST_MESSAGE = 80
_POLL_SECONDS = 0.2


@click.command(
    epilog="""\b
Examples:
  aks-node-agent status
  aks-node-agent status --watch
  aks-node-agent status --json | jq .gpus"""
)
@click.option("--watch", is_flag=True, help="Keep printing changes until Ctrl-C.")
@click.option(
    "--check",
    is_flag=True,
    help="Print one line for node-problem-detector, and exit 0 (healthy), 1 (not) or 2 (unknown).",
)
@json_option
@click.pass_obj
def status(host: Host, watch: bool, check: bool, as_json: bool) -> int:
    """Show the node's state, phases, GPUs and warnings.

    After a failure, the command shows the cause and what to run next. Root also sees the relevant
    log lines and any drift.
    """
    if check and (watch or as_json):
        raise click.UsageError("--check cannot be used with --watch or --json.")
    if check:
        return _check(read_status(host))
    if watch:
        _watch(host, as_json)
    elif not (found := read_status(host)):
        raise Failure(_NOT_RUN, ExitCode.UNIT_START, hint="Run `systemctl start aks-node-agent`.")
    elif as_json:
        show_json(full_json(_with_drift(host, found), read_job(host)))
    else:
        show_status(_with_drift(host, found))
        _show_advice(host, found)
        _warn_of_failed_job(host, found)
    return ExitCode.OK


@click.command(
    epilog="Example: systemctl start aks-node-agent && aks-node-agent wait --timeout 900"
)
@click.option(
    "--timeout", type=click.FloatRange(min=0), metavar="SECONDS", help="Exit 124 after this long."
)
@json_option
@click.pass_obj
def wait(host: Host, timeout: float | None, as_json: bool) -> int:
    """Wait until the node is ready, degraded or failed, and exit with the run's code.

    The command also waits for any Apply call on D-Bus to finish.
    """
    host = host.within(math.inf if timeout is None else timeout)
    while True:
        # The job first: its run writes the status before the job ends.
        job, found = read_job(host), read_status(host)
        queued = job and not job.finished
        if found and (found.state in SETTLED or found.exit_code) and not queued:
            break
        if host.time_left <= 0:
            where = f"is at: {found.headline}" if found else "has not started"
            raise Failure(
                f"timed out; the agent {where}"
                + (", and an Apply has not ended" if queued else ""),
                ExitCode.TIMEOUT,
                hint="See `systemctl status aks-node-agent`.",
            )
        host.sleep(_POLL_SECONDS)
    if as_json:
        show_json(full_json(found, job))
        return found.exit_code
    show(found.state)
    if found.error:
        show_failure(
            Failure(found.error, hint=found.hint), "error" if found.exit_code else "warning"
        )
    _warn_of_failed_job(host, found)
    return found.exit_code


def _warn_of_failed_job(host: Host, status: Status) -> None:
    """Mention an Apply that was refused or rolled back, since the state does not show it."""
    job = read_job(host)
    ended, updated = (
        host.files.modified(it.path(host)) or 0 for it in (records.LAST_JOB, records.STATUS)
    )
    if job and job.exit_code and job.error != status.error and ended >= updated:
        show_warning(f"Apply job {job.job} ended with exit code {job.exit_code}: {job.error}")


def _with_drift(host: Host, status: Status) -> Status:
    record = host.files.path(records.ACCEPTED.path(host))
    # During a run the machine is meant to differ from the ledger.
    if status.state == "provisioning" or not os.access(record, os.R_OK):
        return status
    from aks_node_agent.node.drift import claim_drift, survey_gpus
    from aks_node_agent.node.payloads import load_accepted

    accepted, _loss = load_accepted(host)
    if not accepted:
        return status
    gpus, gpu_drift = survey_gpus(host, accepted)
    return replace(status, gpus=gpus, drift=claim_drift(host) + gpu_drift)


def _check(status: Status | None) -> int:
    code = f" (exit code {status.exit_code})" if status and status.exit_code else ""
    text = status.headline.replace(status.state, status.state + code, 1) if status else _NOT_RUN
    line = " ".join(printable(text).split())
    show(line.encode()[:_LONGEST_MESSAGE].decode(errors="ignore"))
    if status and (status.exit_code or status.state in ("failed", "degraded")):
        return _PROBLEM
    return _NO_PROBLEM if status and status.state in SETTLED else _UNKNOWN


def _watch(host: Host, as_json: bool) -> None:
    from aks_node_agent.daemon.watch import follow

    before = None
    for status in follow(replace(host, progress=show_progress)):
        if as_json:
            show(json.dumps(status.as_json()))
        elif before:
            show_changes(before, status)
        else:
            show_status(status)
            show()
        before = status


def _show_advice(host: Host, status: Status) -> None:
    commands = {}
    if (status.will_retry or status.state not in SETTLED) and _daemon_is_stopped(host):
        commands["systemctl start aks-node-agent"] = "the daemon is not running"
    if status.error:
        from aks_node_agent.diagnosis.excerpt import log_excerpt

        owner, lines = log_excerpt(host, status)
        show_section(f"Log of {owner}", lines)
        if status.exit_code == ExitCode.BAD_INPUT:
            commands["aks-node-agent validate FILE"] = "lists every error in a payload"
            commands["aks-node-agent apply FILE"] = "applies the corrected payload"
        else:
            commands["aks-node-agent doctor"] = "checks the network, the services and the GPUs"
            if not status.has_only_faults:
                commands["aks-node-agent apply"] = "tries again now"
        if os.access(
            host.files.path(records.CANDIDATE.path(host)), os.R_OK
        ) and records.ACCEPTED.exists(host):
            commands["aks-node-agent apply --rollback"] = "drops the pending change"
        commands["aks-node-agent bundle"] = "packs the logs for support"
    show_section("Next, as root", [f"{line:<32}# {why}" for line, why in commands.items()])


def _daemon_is_stopped(host: Host) -> bool:
    from aks_node_agent.host.systemd import AGENT_UNIT, Systemd

    try:
        return Systemd(host).state(AGENT_UNIT).stopped
    except Failure:
        return False
