"""`validate`: everything that is wrong with a payload, with no node needed."""

from dataclasses import asdict

import click

from aks_node_agent.cli.output import json_option, show, show_json
from aks_node_agent.cli.payload_input import file_argument, from_env_option, required_document
from aks_node_agent.config.failure import ExitCode
from aks_node_agent.payload.findings import BadPayload, Finding


@click.command(
    "validate",
    epilog="""\b
Examples:
  aks-node-agent validate payload.json
  aks-node-agent validate --strict --json - < custom-data.txt""",
)
@file_argument
@from_env_option
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@json_option
def command(file: str | None, from_env: bool, strict: bool, as_json: bool) -> int:
    """Check a payload, and list every error and warning.

    FILE is a payload in any dialect and envelope, or - for standard input. The exit code is 0 if
    it can provision a node, and 240 if not.
    """
    from aks_node_agent.payload.reader import read

    document = required_document(file, from_env)
    try:
        findings = read(document).warnings
    except BadPayload as refusal:
        findings = refusal.findings
    errors = sum(finding.is_error for finding in findings)
    valid = not (findings if strict else errors)
    if as_json:
        listed = [asdict(finding) for finding in findings]
        show_json({"source": document.source, "valid": valid, "findings": listed})
    else:
        for finding in findings:
            _show_finding(finding)
        counts = {"error": errors, "warning": len(findings) - errors}
        parts = [f"{count} {noun}{'s' * (count > 1)}" for noun, count in counts.items() if count]
        show(", ".join([f"{document.source}: {'valid' if valid else 'not valid'}", *parts]))
    return ExitCode.OK if valid else ExitCode.BAD_INPUT


def _show_finding(finding: Finding) -> None:
    colour = "red" if finding.is_error else "yellow"
    show(f"{finding.severity}: {finding.summary} [{finding.rule}]", colour=colour)
    if finding.hint:
        show(f"  hint: {finding.hint}")
