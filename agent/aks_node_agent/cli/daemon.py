import click

from aks_node_agent.host.machine import Host


@click.command(epilog="Example: systemctl start aks-node-agent")
@click.pass_obj
def command(host: Host) -> None:
    """Provision this node and report on it. This is what aks-node-agent.service runs."""
    from aks_node_agent.daemon.lifecycle import Daemon

    Daemon(host).serve()
