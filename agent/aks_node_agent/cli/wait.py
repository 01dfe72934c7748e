import math

import click

from aks_node_agent.cli.output import json_option, show, show_failure, show_json
from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.host.machine import Host
from aks_node_agent.report.status import SETTLED, read_status

_POLL_SECONDS = 0.2


@click.command(
    epilog="Example: systemctl start aks-node-agent && aks-node-agent wait --timeout 900"
)
@click.option("--timeout", type=click.FloatRange(min=0), metavar="SECONDS", help="Then exit 124.")
@json_option
@click.pass_obj
def command(host: Host, timeout: float | None, as_json: bool) -> int:
    """Wait until the node is ready, degraded or failed, and exit with the run's code."""
    host = host.within(math.inf if timeout is None else timeout)
    while not ((status := read_status(host)) and (status.state in SETTLED or status.exit_code)):
        if host.time_left <= 0:
            where = f"is at: {status.headline}" if status else "has not started"
            raise Failure(
                f"timed out; the agent {where}",
                ExitCode.TIMEOUT,
                hint="See `systemctl status aks-node-agent`.",
            )
        host.sleep(_POLL_SECONDS)
    if as_json:
        show_json(status.as_json())
    else:
        show(status.state)
        if status.error:
            show_failure(Failure(status.error, hint=status.hint))
    return status.exit_code
