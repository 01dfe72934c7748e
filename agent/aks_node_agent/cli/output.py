"""Results go to standard output and all else to standard error, free of control characters."""

import json
import os
import sys
from pathlib import Path
from typing import TextIO

import click

from aks_node_agent.config.failure import Failure
from aks_node_agent.config.text import printable

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def show(text: str = "", *, colour: str | None = None, err: bool = False) -> None:
    """click takes the colour out again unless the stream is a terminal."""
    text = printable(text)
    if colour and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
        text = click.style(text, colour)
    try:
        click.echo(text, err=err)
    except OSError:
        if not err:
            raise
        discard(sys.stderr)  # A run must not end half way because nobody reads its progress.


def discard(stream: TextIO) -> None:
    """For a stream that cannot be written. Python would complain of it again as it exits."""
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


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
