"""`validate`, `convert` and `schema`, and how any command reads a payload from its arguments."""

import os
from dataclasses import asdict

import click

from aks_node_agent.cli.output import json_option, show, show_json, show_warning
from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.payload.findings import BadPayload, Finding
from aks_node_agent.payload.raw import RawPayload, read_bounded

PAYLOAD_FILE = click.Path(allow_dash=True, readable=False)
"""Lets a shell complete the name, and leaves any complaint to `read_file`."""
file_argument = click.argument("file", required=False, type=PAYLOAD_FILE)
from_env_option = click.option(
    "--from-env", is_flag=True, help="Read a CSE command's variables from the environment."
)


@click.command(
    epilog="""\b
Examples:
  aks-node-agent validate payload.json
  aks-node-agent validate --strict --json - < custom-data.txt""",
)
@file_argument
@from_env_option
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@json_option
def validate(file: str | None, from_env: bool, strict: bool, as_json: bool) -> int:
    """Check a payload, and list every error and warning.

    FILE is a payload in any supported format, or - for standard input. The exit code is 0 if the
    payload is valid, and 240 if not.
    """
    from aks_node_agent.payload.reader import read

    raw = _given_payload(file, from_env)
    try:
        findings = read(raw).warnings
    except BadPayload as refusal:
        findings = refusal.findings
    errors = sum(finding.is_error for finding in findings)
    valid = not (findings if strict else errors)
    if as_json:
        listed = [asdict(finding) for finding in findings]
        show_json({"source": raw.source, "valid": valid, "findings": listed})
    else:
        for finding in findings:
            _show_finding(finding)
        counts = {"error": errors, "warning": len(findings) - errors}
        parts = [f"{count} {noun}{'s' * (count > 1)}" for noun, count in counts.items() if count]
        show(", ".join([f"{raw.source}: {'valid' if valid else 'not valid'}", *parts]))
    return ExitCode.OK if valid else ExitCode.BAD_INPUT


@click.command(
    epilog="""\b
Example:
  aks-node-agent convert cse-command.sh --show-secrets > payload.json""",
)
@file_argument
@from_env_option
@click.option("--show-secrets", is_flag=True, help="Print secrets, so that the result is usable.")
@click.option("--json", is_flag=True, expose_value=False, help="The result is always JSON.")
def convert(file: str | None, from_env: bool, show_secrets: bool) -> None:
    """Print a payload as AKSNodeConfig v1 JSON.

    FILE is a payload in any supported format, or - for standard input. Values are not validated
    and no defaults are added. The command warns about each part that it cannot convert.
    """
    from aks_node_agent.payload.export import as_json, losses
    from aks_node_agent.payload.reader import read_unvalidated

    reading = read_unvalidated(_given_payload(file, from_env))
    for finding in (*reading.warnings, *losses(reading.config)):
        show_warning(str(finding))
    show_json(as_json(reading.config, show_secrets=show_secrets))


@click.command(
    epilog="""\b
Example:
  aks-node-agent schema > aks-node-config.schema.json""",
)
@click.option("--json", is_flag=True, expose_value=False, help="The result is always JSON.")
def schema() -> None:
    """Print the JSON Schema of AKSNodeConfig, for editors and payload generators."""
    from aks_node_agent.payload.export import json_schema

    show_json(json_schema())


def read_file(name: str) -> RawPayload:
    """Read the file with this name, or standard input for `-`."""
    source = "standard input" if name == "-" else name
    try:
        with click.open_file(name, "rb") as stream:
            return RawPayload(source, read_bounded(stream))
    except OSError as error:
        raise Failure(f"cannot read {source}: {error.strerror}", ExitCode.BAD_INPUT) from error


def read_environment() -> RawPayload:
    from aks_node_agent.payload.dialects.variables import variable_file

    return RawPayload("the environment", variable_file(os.environ))


def _given_payload(file: str | None, from_env: bool) -> RawPayload:
    if file is not None and from_env:
        raise click.UsageError("Give FILE or --from-env, not both.")
    if file is None and not from_env:
        raise click.UsageError("Give a FILE, - for standard input, or --from-env.")
    return read_environment() if file is None else read_file(file)


def _show_finding(finding: Finding) -> None:
    colour = "red" if finding.is_error else "yellow"
    show(f"{finding.severity}: {finding.summary} [{finding.rule}]", colour=colour)
    if finding.hint:
        show(f"  hint: {finding.hint}")
