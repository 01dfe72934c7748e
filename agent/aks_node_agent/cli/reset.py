from dataclasses import replace

import click

from aks_node_agent.cli.output import json_option, show, show_json, show_progress, show_warning
from aks_node_agent.host.machine import Host


@click.command(epilog="Example: aks-node-agent reset && cloud-init clean")
@click.option("--force", is_flag=True, help="Go ahead although kubelet is running.")
@json_option
@click.pass_obj
def command(host: Host, force: bool, as_json: bool) -> None:
    """Seal an image: remove the payload, secrets and results of this VM.

    The agent and kubelet are stopped. The next boot provisions from the payload that it is given.
    """
    from aks_node_agent.run.seal import seal

    cleared = seal(replace(host, progress=show_progress, warn=show_warning), force=force)
    if as_json:
        show_json({"cleared": cleared})
    else:
        show("\n".join(f"cleared {path}" for path in cleared) or "Nothing to clear.")
