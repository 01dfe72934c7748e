from dataclasses import replace
from itertools import groupby
from textwrap import indent

import click

from aks_node_agent.cli.output import json_option, show, show_json, show_warning
from aks_node_agent.cli.request import request_from, request_options
from aks_node_agent.host.machine import Host

CHANGES_FOUND = 2


@click.command(
    epilog="""\b
Examples:
  aks-node-agent plan payload.json
  aks-node-agent plan --mig-layout MIG3g,MIG2g,MIG2g"""
)
@request_options
@json_option
@click.pass_obj
def command(host: Host, file: str | None, mig_layout: str | None, as_json: bool) -> int:
    """Show what `apply` would change, with secrets hidden. Exits 2 if anything, else 0."""
    from aks_node_agent.run.plan import plan

    entries = plan(replace(host, warn=show_warning), request_from(file, mig_layout))
    if as_json:
        show_json({"changes": [vars(entry) for entry in entries]})
        return CHANGES_FOUND if entries else 0
    for phase, its_entries in groupby(entries, lambda entry: entry.phase):
        show(f"{phase}:")
        for entry in its_entries:
            show(f"  {entry.summary}")
            if entry.needs_force:
                show(f"    needs --force: {entry.needs_force}", colour="yellow")
            for line in entry.detail.splitlines():
                show(indent(line, "    "), colour={"+": "green", "-": "red"}.get(line[:1]))
    if not entries:
        show("Nothing to change.")
    return CHANGES_FOUND if entries else 0
