from dataclasses import replace

import click

from aks_node_agent.cli.output import show_progress, show_warning
from aks_node_agent.host.machine import Host


@click.command(hidden=True)
@click.pass_obj
def command(host: Host) -> None:
    """Internal: what aks-node-agent-mig.service runs at each boot."""
    from aks_node_agent.run.rebuild import rebuild

    rebuild(replace(host, progress=show_progress, warn=show_warning), only_empty=False)
