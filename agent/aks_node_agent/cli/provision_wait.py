"""`provision-wait`: AgentBaker's command, with its output and exit status."""

import click

from aks_node_agent.cli.output import show_failure
from aks_node_agent.config.failure import Failure
from aks_node_agent.host.machine import Host

_POLL_SECONDS = 0.1


@click.command(epilog="Example: aks-node-agent provision-wait | jq -r .Error")
@click.pass_obj
def command(host: Host) -> int:
    """Wait for provisioning to end, and print provision.json.

    Like AgentBaker's command, it has no time limit, and exits 1 for any failure.
    """
    from aks_node_agent.report.verdict import RESULT, exit_code_in
    from aks_node_agent.run.identity import has_verdict

    while not has_verdict(host):
        host.sleep(_POLL_SECONDS)
    result = host.files.read(RESULT) or b""
    click.echo(result, nl=False)
    if (code := exit_code_in(result)) is None:
        show_failure(Failure(f"{RESULT} is missing or holds no ExitCode"))
    elif code:
        show_failure(Failure(f"provisioning failed with exit code {code}"))
    return int(code != 0)
