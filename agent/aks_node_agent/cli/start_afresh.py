from dataclasses import replace

import click

from aks_node_agent.cli.output import show_progress, show_warning
from aks_node_agent.host.machine import Host


@click.command(hidden=True)
@click.pass_obj
def command(host: Host) -> None:
    """Internal: what aks-node-agent-captured.service runs at a captured image's first boot."""
    from aks_node_agent.host.locks import locked
    from aks_node_agent.run.identity import leave_captured_image_behind

    with locked(host, "run", wait=60):
        leave_captured_image_behind(replace(host, progress=show_progress, warn=show_warning))
