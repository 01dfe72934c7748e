"""`provision`: AgentBaker's command, with its flags, output and exit status."""

import os
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import click

from aks_node_agent.cli.apply import show_line
from aks_node_agent.cli.output import show, show_failure, show_progress, show_warning
from aks_node_agent.cli.payload_input import from_env_option, read_environment, read_file
from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.host.machine import Host

if TYPE_CHECKING:
    from aks_node_agent.run.first_run import Call


@click.command(
    epilog="""\b
Example:
  aks-node-agent provision --provision-config payload.json"""
)
@click.option("--provision-config", metavar="FILE", help="An AKSNodeConfig.")
@click.option("--nbc-cmd", metavar="FILE", help="A CSE command. It wins over an AKSNodeConfig.")
@from_env_option
@click.option("--dry-run", is_flag=True, help="List what would change, and change nothing.")
@click.pass_obj
def command(
    host: Host, provision_config: str | None, nbc_cmd: str | None, from_env: bool, dry_run: bool
) -> int:
    """Provision this node once, as AgentBaker's command does, and print provision.json.

    With no option, the payload is the one that the node holds. On a provisioned node it only
    repeats the verdict. It exits with the verdict's code, but with 1 for a bad payload file.
    """
    from aks_node_agent.run import switch
    from aks_node_agent.run.first_run import Call, LeftToUpstream

    if (file := nbc_cmd or provision_config) and from_env:
        raise click.UsageError("Give a file or --from-env, not both.")
    call = Call(file, partial(read_file, file)) if file else Call()
    try:
        call = call_from_environment() if from_env else call
        code = _rehearse(host, call) if dry_run else answer(host, call)
    except LeftToUpstream:
        hint = "`aks-node-agent apply` takes the node over all the same."
        raise Failure(
            f"the setting `provisioner` or the tag {switch.TAG} leaves this node to AgentBaker",
            ExitCode.NEEDS_FORCE,
            hint=hint,
        ) from None
    except Failure as failure:
        show_failure(failure)
        code = failure.exit_code
    return code if from_env else controller_status(code)


def call_from_environment() -> "Call":
    """The variables leave the environment, so that no program that we start inherits a secret."""
    from aks_node_agent.payload.dialects.variables import is_known
    from aks_node_agent.run.first_run import Call

    document = read_environment()
    for name in list(filter(is_known, os.environ)):
        del os.environ[name]
    return Call(document.source, lambda: document)


def answer(host: Host, call: "Call") -> int:
    from aks_node_agent.report.verdict import RESULT
    from aks_node_agent.run.first_run import first_run

    code = first_run(replace(host, progress=show_progress, warn=show_warning), call, show_line)
    click.echo(host.files.read(RESULT), nl=False)
    return code


def controller_status(code: int) -> int:
    """aks-node-controller passes its scripts' code on, and exits 1 for a failure of its own."""
    return 1 if code == ExitCode.BAD_INPUT else code


def _rehearse(host: Host, call: "Call") -> int:
    from aks_node_agent.run.identity import has_verdict, provisioned_by_others
    from aks_node_agent.run.plan import plan
    from aks_node_agent.run.request import Request

    if has_verdict(host) or provisioned_by_others(host):
        show_progress("this node has been provisioned; there is nothing to do")
        return 0
    request = Request(call.read() if call.read else None)
    for entry in plan(replace(host, warn=show_warning), request):
        show(f"{entry.phase}: {entry.summary}")
    return 0
