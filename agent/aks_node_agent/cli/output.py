"""Results go to standard output and all else to standard error, free of control characters."""

import json
import os

import click

from aks_node_agent.config.failure import Failure
from aks_node_agent.config.text import printable

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def show(text: str = "", *, colour: str | None = None, err: bool = False) -> None:
    click.secho(printable(text), fg=None if os.environ.get("NO_COLOR") else colour, err=err)


def show_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def show_warning(text: str) -> None:
    show(f"warning: {text}", colour="yellow", err=True)


def show_failure(failure: Failure) -> None:
    show(f"error: {failure.cause}", colour="red", err=True)
    if failure.hint:
        show(f"hint: {failure.hint}", err=True)


def show_progress(text: str) -> None:
    show(text, err=True)
