"""`convert`: any payload as AKSNodeConfig v1 JSON."""

import click

from aks_node_agent.cli.output import show_json, show_warning
from aks_node_agent.cli.payload_input import file_argument, from_env_option, required_document


@click.command(
    "convert",
    epilog="""\b
Example:
  aks-node-agent convert cse-command.sh --show-secrets > payload.json""",
)
@file_argument
@from_env_option
@click.option("--show-secrets", is_flag=True, help="Print secrets, so that the result is usable.")
@click.option("--json", is_flag=True, expose_value=False, help="The result is always JSON.")
def command(file: str | None, from_env: bool, show_secrets: bool) -> None:
    """Print a payload as AKSNodeConfig v1 JSON.

    FILE is a payload in any dialect and envelope, or - for standard input. Values are not judged
    and no default is added. Each part that is left out gets a warning.
    """
    from aks_node_agent.payload.export import as_json, losses
    from aks_node_agent.payload.reader import read_unvalidated

    reading = read_unvalidated(required_document(file, from_env))
    for finding in (*reading.warnings, *losses(reading.config)):
        show_warning(str(finding))
    show_json(as_json(reading.config, show_secrets=show_secrets))
