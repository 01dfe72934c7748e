"""The command line. A command's module is loaded only when the command is used."""

import gc
import os
import sys
from importlib import import_module
from typing import Any

import click

from aks_node_agent import __version__
from aks_node_agent.cli.output import discard, failure_of, show_failure
from aks_node_agent.config.failure import ExitCode, Failure

# In the order of --help.
COMMANDS = {
    "new-payload": "new_payload",
    **dict.fromkeys(("validate", "convert", "schema"), "payload"),
    "render": "render",
    "mig": "mig",
    **dict.fromkeys(("plan", "apply"), "apply"),
    "daemon": "service",
    **dict.fromkeys(("status", "wait"), "status"),
    **dict.fromkeys(("blame", "doctor", "bundle"), "diagnose"),
    **dict.fromkeys(("provision", "provision-wait", "enter"), "agentbaker"),
    **dict.fromkeys(("clear-xids", "reset"), "service"),
    **dict.fromkeys(("start-afresh", "rebuild-partitions", "warn-of-removal"), "service"),
}
INTERRUPTED = 130
_PARTITIONING = (["mig", "apply"], ["mig", "clear"])
_PROVISIONING = ("apply", "provision", "enter")
# `enter` loads them itself, to give a result even on bad ones.
_WITHOUT_SETTINGS = ("new-payload", "validate", "convert", "schema", "render", "enter")
_HELP = ["-h", "--help"]


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = import_module(f"{__name__}.{COMMANDS[cmd_name]}")
        command: click.Command = getattr(module, cmd_name.replace("-", "_"))
        command.short_help = command.get_short_help_str(limit=200)  # wrapped in the list, not cut
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[:2] in _PARTITIONING and not (ctx.resilient_parsing or {*_HELP} & {*args}):
            _start_nvml(ctx)
        name, command, rest = super().resolve_command(ctx, args)
        if ctx.obj is None and not ctx.resilient_parsing and name not in _WITHOUT_SETTINGS:
            ctx.obj = _this_machine(only_for_help=bool({*_HELP} & {*rest}))
        return name, command, rest


def _start_nvml(ctx: click.Context) -> None:
    """Start the NVML child now, so that its imports run beside those of the command."""
    from aks_node_agent.gpu.nvml.client import pooled

    host: Any = ctx.obj or _this_machine(only_for_help=False)
    ctx.obj = ctx.with_resource(pooled(host))
    ctx.obj.nvml_pool.start(host)


def _this_machine(*, only_for_help: bool) -> object:
    from aks_node_agent.config.settings import load_settings
    from aks_node_agent.host.machine import Host

    try:
        return Host(settings=load_settings(os.environ))
    except Failure:
        if only_for_help:
            return Host()
        raise


@click.group(
    cls=LazyGroup,
    context_settings={"help_option_names": _HELP},
    epilog="""\b
Examples:
  aks-node-agent validate payload.json
  aks-node-agent mig plan MIG3g,MIG2g,MIG1g --gpu h100-80gb
  aks-node-agent status

\b
Completion, for bash, zsh or fish:
  eval "$(_AKS_NODE_AGENT_COMPLETE=bash_source aks-node-agent)\"""",
)
@click.version_option(__version__, message="aks-node-agent %(version)s")
def agent() -> None:
    """Turn an Azure VM into an AKS node and keep its GPUs partitioned."""


def invoke(arguments: list[str], host: object = None) -> int:
    """Run one command line against `host`, or this machine, and return its exit code."""
    try:
        return agent.main(arguments, "aks-node-agent", standalone_mode=False, obj=host) or 0
    except click.ClickException as error:
        error.show()
        return ExitCode.USAGE
    except click.Abort:
        return INTERRUPTED
    except (Failure, OSError) as error:
        if isinstance(error, OSError) and not error.errno:
            raise
        if isinstance(error, OSError) and not error.filename:
            discard(sys.stdout)
        show_failure(failure := failure_of(error))
        return failure.exit_code


def main() -> None:
    os.umask(0o022)  # for the programs that we run, whose files the whole node needs
    # structlog imports rich wherever it is installed, as on Ubuntu 24.04: 70 modules for nothing.
    sys.modules["rich"] = None  # type: ignore[assignment]
    # Imports make many objects and no garbage, and by default every 700 start a collection.
    gc.set_threshold(50_000)
    if sys.argv[1:] and sys.argv[1] in _PROVISIONING:
        from aks_node_agent.daemon.service import TERMINATED, exit_on_sigterm

        exit_on_sigterm(TERMINATED)
    code = invoke(sys.argv[1:])
    gc.freeze()  # or the exit searches every module for garbage
    sys.exit(code)
