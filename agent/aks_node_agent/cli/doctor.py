from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from aks_node_agent.cli.output import json_option, show, show_json
from aks_node_agent.host.machine import Host

if TYPE_CHECKING:
    from aks_node_agent.config.model import NodeConfig

CHECK_FAILED = 1
_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}


@click.command(
    epilog="""\b
Examples:
  aks-node-agent doctor
  aks-node-agent doctor --image --payload payload.json"""
)
@click.option("--image", is_flag=True, help="Check an image that is being built, offline.")
@click.option(
    "--payload",
    metavar="FILE",
    type=click.Path(allow_dash=True, readable=False),
    help="With --image: a payload like those that its nodes will get. It needs no credentials.",
)
@json_option
@click.pass_obj
def command(host: Host, image: bool, payload: str | None, as_json: bool) -> int:
    """Check the network, services and GPUs, and say how to fix them.

    It changes nothing. The exit code is 1 if a check fails, and 0 if at most some warn.
    """
    if payload and not image:
        raise click.UsageError("--payload goes with --image.")
    if image:
        from aks_node_agent.diagnosis.image import examine_image

        examination = examine_image(host, _config(payload) if payload else None)
    else:
        from aks_node_agent.diagnosis.doctor import examine_node

        examination = examine_node(host)
    results = []
    for result in examination:
        results.append(result)
        if not as_json:
            line = f"{result.verdict:<9}{result.name:<16}{result.detail}"
            show(line, colour=_COLOURS.get(result.verdict))
            if result.fix:
                show(f"{'':<25}fix: {result.fix}")
    healthy = all(result.verdict != "failed" for result in results)
    if as_json:
        show_json({"healthy": healthy, "checks": [*map(asdict, results)]})
    return 0 if healthy else CHECK_FAILED


def _config(file: str) -> "NodeConfig":
    from aks_node_agent.cli.payload_input import read_file
    from aks_node_agent.payload.findings import BadPayload
    from aks_node_agent.payload.reader import read, read_unvalidated

    document = read_file(file)
    try:
        return read(document).config
    except BadPayload as refusal:
        # An image is built before its clusters exist.
        if wrong := [it for it in refusal.findings if it.is_error and it.rule != "required"]:
            raise BadPayload(*wrong, source=document.source) from None
    return read_unvalidated(document).config
