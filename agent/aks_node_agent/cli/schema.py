"""`schema`: the payload's JSON Schema."""

import click

from aks_node_agent.cli.output import show_json


@click.command(
    "schema",
    epilog="""\b
Example:
  aks-node-agent schema > aks-node-config.schema.json""",
)
@click.option("--json", is_flag=True, expose_value=False, help="The result is always JSON.")
def command() -> None:
    """Print the JSON Schema of AKSNodeConfig, for editors and producers."""
    from aks_node_agent.payload.schema import json_schema

    show_json(json_schema())
