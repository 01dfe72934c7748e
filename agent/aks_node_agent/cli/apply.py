from dataclasses import replace
from typing import TYPE_CHECKING

import click

from aks_node_agent.cli.output import json_option, show, show_json, show_progress
from aks_node_agent.cli.request import request_from, request_options
from aks_node_agent.host.machine import Host

if TYPE_CHECKING:
    from aks_node_agent.report.lines import Line


@click.command(
    epilog="""\b
Examples:
  aks-node-agent apply payload.json
  aks-node-agent apply --mig-layout MIG3g,MIG2g,MIG2g
  aks-node-agent apply      # repairs drift"""
)
@request_options
@click.option("--force", is_flag=True, help="Go ahead even if running workloads are disrupted.")
@json_option
@click.pass_obj
def command(
    host: Host, file: str | None, mig_layout: str | None, force: bool, as_json: bool
) -> int:
    """Bring this node to the state that FILE describes, or the accepted payload."""
    from aks_node_agent.run.provisioning import exclusively, provision
    from aks_node_agent.run.reboot import reboot

    request = replace(request_from(file, mig_layout), force=force)
    with exclusively(replace(host, progress=show_progress), show_line) as reporter:
        outcome = provision(reporter, request)
        if outcome.error != reporter.status.error:
            show(f"error: {outcome.error}", colour="red", err=True)
        if as_json:
            result = {"exit_code": outcome.exit_code, "error": outcome.error}
            show_json({**reporter.status.as_json(), **result, "changes": reporter.changes})
        if outcome.state == "reboot-pending" and not outcome.exit_code:
            reboot(reporter.host)
    return outcome.exit_code


def show_line(line: "Line") -> None:
    show(line.text, colour={"warning": "yellow", "error": "red"}.get(line.level), err=True)
