"""`enter`: what the shims in front of AgentBaker's entry points run."""

import os
from dataclasses import replace

import click

from aks_node_agent.cli.output import show_progress
from aks_node_agent.cli.provision import answer, call_from_environment, controller_status
from aks_node_agent.config.failure import Failure
from aks_node_agent.config.settings import SETTINGS_FILE, load_settings
from aks_node_agent.host.commands import replace_process
from aks_node_agent.host.machine import Host


@click.command(hidden=True)
@click.argument("entry", type=click.Choice(["launcher", "start-script"]))
@click.argument("original", nargs=-1, required=True)
@click.pass_obj
def command(host: Host | None, entry: str, original: tuple[str, ...]) -> int:
    """Internal: answer in ENTRY's place, or run ORIGINAL if the switch is at `upstream`."""
    from aks_node_agent.payload.envelopes import PAYLOAD_FILES
    from aks_node_agent.run.first_run import Call, LeftToUpstream

    environment = dict(os.environ)
    call = Call() if entry == "launcher" else call_from_environment()
    try:
        host = host or Host(settings=load_settings(environment))
    except Failure as failure:  # The platform has to hear of it, or it waits for a verdict.
        host, call = Host(), Call(str(SETTINGS_FILE), obstacle=failure)
    if entry == "launcher" and not any(map(host.files.exists, PAYLOAD_FILES)):
        show_progress("there is no payload file, so there is nothing to do")
        return 0
    try:
        code = answer(host, replace(call, starts_upstream=True))
    except LeftToUpstream:
        replace_process(original, environment)
    return controller_status(code) if entry == "launcher" else code
