"""`render`: the configuration files that a node would get, with no node needed."""

from pathlib import Path

import click

from aks_node_agent.cli.output import json_option, show, show_json, show_warning
from aks_node_agent.cli.payload import PAYLOAD_FILE, read_file
from aks_node_agent.host.facts import TYPICAL_SYSTEMS


@click.command(
    epilog="""\b
Example:
  aks-node-agent render payload.json --out node --os ubuntu-24.04""",
)
@click.argument("file", type=PAYLOAD_FILE)
@click.option(
    "--out",
    required=True,
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="The directory to use as the node's root.",
)
@click.option(
    "--os", "system", required=True, type=click.Choice(list(TYPICAL_SYSTEMS)), help="The node's OS."
)
@click.option("--force", is_flag=True, help="Replace files in DIR that differ.")
@json_option
def render(file: str, out: Path, system: str, force: bool, as_json: bool) -> None:
    """Write the configuration files that a node would get, and list them.

    FILE is a payload in any supported format, or - for standard input. The files contain the
    payload's secrets, as they would on the node. Values that only a real node has, such as its
    addresses and keys, are left out.
    """
    from aks_node_agent.engine.files import File
    from aks_node_agent.node.render import render_files, write
    from aks_node_agent.payload.reader import read

    reading = read(read_file(file))
    rendering = render_files(reading.config, system)
    for warning in dict.fromkeys((*map(str, reading.warnings), *rendering.warnings)):
        show_warning(warning)
    write(rendering, out, force=force)
    listed = [
        {"path": each.path, "mode": f"{each.mode:04o}"}
        if isinstance(each, File)
        else {"path": each.path, "link": each.target}
        for each in rendering.files
    ]
    if as_json:
        show_json({"files": listed})
        return
    for entry in listed:
        show(f"{entry.get('mode', 'link')} {entry['path']}")
