"""`status`. Probes run it often, so what only root or a failure needs is imported late."""

import json
import os
from dataclasses import replace

import click

from aks_node_agent.cli.output import json_option, show, show_json, show_progress
from aks_node_agent.cli.status_view import show_changes, show_section, show_status
from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.config.text import printable
from aks_node_agent.host.machine import Host
from aks_node_agent.report.status import SETTLED, Status, read_status

_NOT_RUN = "the agent has not run since this machine booted"
# node-problem-detector's plugin protocol. It cuts the message at 80 bytes unless told otherwise.
_NO_PROBLEM, _PROBLEM, _UNKNOWN = 0, 1, 2
_LONGEST_MESSAGE = 80


@click.command(
    epilog="""\b
Examples:
  aks-node-agent status
  aks-node-agent status --watch
  aks-node-agent status --json | jq .gpus"""
)
@click.option("--watch", is_flag=True, help="Go on to print each change, until Ctrl-C.")
@click.option(
    "--check",
    is_flag=True,
    help="One line for node-problem-detector. Exits 0 if well, 1 for a problem, 2 if not known.",
)
@json_option
@click.pass_obj
def command(host: Host, watch: bool, check: bool, as_json: bool) -> int:
    """Show the node's state, phases, GPUs and warnings.

    After a failure it shows the cause and what to run next. Root is also shown the log lines that
    bear on it, and any drift.
    """
    if check and (watch or as_json):
        raise click.UsageError("--check goes with neither --watch nor --json.")
    if check:
        return _check(read_status(host))
    if watch:
        _watch(host, as_json)
    elif not (status := read_status(host)):
        raise Failure(_NOT_RUN, ExitCode.UNIT_START, hint="Run `systemctl start aks-node-agent`.")
    elif as_json:
        show_json(with_drift(host, status).as_json())
    else:
        show_status(with_drift(host, status))
        _show_advice(host, status)
    return ExitCode.OK


def with_drift(host: Host, status: Status) -> Status:
    record = host.files.path(f"{host.settings.state_dir}/accepted.json")
    # During a run the machine is meant to differ from the ledger.
    if status.state == "provisioning" or not os.access(record, os.R_OK):
        return status
    from aks_node_agent.run import accepted
    from aks_node_agent.run.drift import claim_drift, look_at_gpus

    if not (assignment := accepted.load(host, "accepted")):
        return status
    gpus, gpu_drift = look_at_gpus(host, assignment)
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
    from aks_node_agent.diagnosis.watch import follow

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
            commands["aks-node-agent validate FILE"] = "lists all that is wrong with a payload"
            commands["aks-node-agent apply FILE"] = "hands over the corrected one"
        else:
            commands["aks-node-agent doctor"] = "checks the network, the services and the GPUs"
            commands["aks-node-agent apply"] = "tries again now"
        commands["aks-node-agent bundle"] = "packs the logs for support"
    show_section("Next, as root", [f"{line:<32}# {why}" for line, why in commands.items()])


def _daemon_is_stopped(host: Host) -> bool:
    from aks_node_agent.host.systemd import AGENT_UNIT, Systemd

    try:
        return Systemd(host).state(AGENT_UNIT).stopped
    except Failure:
        return False
