"""The arguments that `plan` and `apply` share."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from aks_node_agent.run.request import Request

F = TypeVar("F", bound=Callable[..., Any])


def request_options(function: F) -> F:
    layout = click.option(
        "--mig-layout",
        metavar="LAYOUT",
        help="Names joined by commas. They replace the payload's layout, across reboots too.",
    )
    return click.argument("file", required=False, type=click.Path(allow_dash=True))(
        layout(function)
    )


def request_from(file: str | None, mig_layout: str | None) -> "Request":
    from aks_node_agent.cli.payload_input import read_file
    from aks_node_agent.mig.layout import parse_layout
    from aks_node_agent.run.request import Request

    names = () if mig_layout is None else parse_layout(mig_layout).names
    return Request(None if file is None else read_file(file), names)
