"""The FILE argument and the --from-env option of the commands that take a payload."""

import os

import click

from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.payload.document import Document
from aks_node_agent.payload.limits import read_bounded

PAYLOAD_FILE = click.Path(allow_dash=True, readable=False)
"""Lets a shell complete the name, and leaves any complaint to `read_file`."""
file_argument = click.argument("file", required=False, type=PAYLOAD_FILE)
from_env_option = click.option(
    "--from-env", is_flag=True, help="Read a CSE command's variables from the environment."
)


def read_file(name: str) -> Document:
    """The file with this name, or standard input for `-`."""
    source = "standard input" if name == "-" else name
    try:
        with click.open_file(name, "rb") as stream:
            return Document(source, read_bounded(stream))
    except OSError as error:
        raise Failure(f"cannot read {source}: {error.strerror}", ExitCode.BAD_INPUT) from error


def read_environment() -> Document:
    from aks_node_agent.payload.dialects.variables import variable_file

    return Document("the environment", variable_file(os.environ))


def given_document(file: str | None, from_env: bool) -> Document | None:
    if file is not None and from_env:
        raise click.UsageError("Give FILE or --from-env, not both.")
    if from_env:
        return read_environment()
    return None if file is None else read_file(file)


def required_document(file: str | None, from_env: bool) -> Document:
    if (document := given_document(file, from_env)) is None:
        raise click.UsageError("Give a FILE, - for standard input, or --from-env.")
    return document
