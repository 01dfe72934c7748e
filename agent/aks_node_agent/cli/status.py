import os
from dataclasses import replace

import click

from aks_node_agent.cli.output import json_option, show_json
from aks_node_agent.cli.status_view import show_status
from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.host.machine import Host
from aks_node_agent.report.status import Status, read_status


@click.command(epilog="Example: aks-node-agent status --json | jq .gpus")
@json_option
@click.pass_obj
def command(host: Host, as_json: bool) -> None:
    """Show the node's state, phases, GPUs and warnings. Root is also shown any drift."""
    if not (status := read_status(host)):
        raise Failure(
            "the agent has not run since this machine booted",
            ExitCode.UNIT_START,
            hint="Run `systemctl start aks-node-agent`.",
        )
    status = with_drift(host, status)
    if as_json:
        show_json(status.as_json())
    else:
        show_status(status)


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
