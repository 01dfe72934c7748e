import json
import os
import sys
from dataclasses import asdict
from pathlib import Path

import click

from aks_node_agent.cli.output import json_option, show, show_json, show_progress
from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.host.machine import Host
from aks_node_agent.report.status import read_status

_SECONDS = 300


@click.command(
    epilog="""\b
Examples:
  aks-node-agent bundle
  ssh node sudo aks-node-agent bundle --out - > node.tar.gz"""
)
@click.option(
    "--out",
    metavar="FILE",
    type=click.Path(allow_dash=True, readable=False),
    help="A new file, a directory to put it in, or - for standard output. Default: here.",
)
@json_option
@click.pass_obj
def command(host: Host, out: str | None, as_json: bool) -> None:
    """Pack logs, status, plan and configuration for support.

    Secrets are hidden, and only its owner can read the archive. Its path is printed.
    """
    from aks_node_agent.run.bundle import bundle_name, write_bundle

    name, status = bundle_name(host), read_status(host)
    more = {"plan.json": _plan, "doctor.json": _doctor}
    if out == "-":
        if as_json or sys.stdout.isatty():
            raise click.UsageError("`--out -` needs a pipe or a file, and no --json.")
        write_bundle(host.within(_SECONDS), status, name, sys.stdout.buffer, more)
        return
    path = Path(out or ".").absolute()
    path = path / f"{name}.tar.gz" if path.is_dir() else path
    with os.fdopen(_create(path), "wb") as file:
        try:
            show_progress("collecting logs and running the checks")
            write_bundle(host.within(_SECONDS), status, name, file, more)
        except BaseException:
            path.unlink()
            raise
    if as_json:
        show_json({"path": str(path)})
    else:
        show(str(path))


def _create(path: Path) -> int:
    try:
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except OSError as error:
        cause = f"cannot create {path}: {error.strerror}"
        raise Failure(cause, ExitCode.FILE_WRITE, hint="Name another with --out.") from error


def _plan(host: Host) -> str:
    from aks_node_agent.run.plan import plan
    from aks_node_agent.run.request import Request

    return json.dumps({"changes": [*map(asdict, plan(host, Request()))]}, indent=2)


def _doctor(host: Host) -> str:
    from aks_node_agent.diagnosis.doctor import examine_node

    return json.dumps({"checks": [*map(asdict, examine_node(host))]}, indent=2)
