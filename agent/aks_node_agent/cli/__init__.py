"""The command line. Each command is the `command` of the module with its name, loaded on use."""

import os
import sys
from importlib import import_module

import click

from aks_node_agent import __version__
from aks_node_agent.cli.output import show_failure
from aks_node_agent.config.failure import ExitCode, Failure

COMMANDS = (
    "validate",
    "convert",
    "schema",
    "render",
    "mig",
    "plan",
    "apply",
    "daemon",
    "status",
    "wait",
    "provision",
    "provision-wait",
    "reset",
    "enter",
    "start-afresh",
    "rebuild-partitions",
)
INTERRUPTED = 130


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"{__name__}.{cmd_name.replace('-', '_')}").command
        return command


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="aks-node-agent %(version)s")
@click.pass_context
def agent(ctx: click.Context) -> None:
    """Turn an Azure VM into an AKS node and keep its GPUs partitioned."""
    # `enter` loads the settings itself, to give a verdict even on bad ones.
    if ctx.obj is None and ctx.invoked_subcommand != "enter":
        from aks_node_agent.config.settings import load_settings
        from aks_node_agent.host.machine import Host

        ctx.obj = Host(settings=load_settings(os.environ))


def invoke(arguments: list[str], host: object = None) -> int:
    """Run one command line against `host`, or this machine, and return its exit code."""
    try:
        return agent.main(arguments, "aks-node-agent", standalone_mode=False, obj=host) or 0
    except click.ClickException as error:
        error.show()
        return ExitCode.USAGE
    except click.Abort:
        return INTERRUPTED
    except Failure as failure:
        show_failure(failure)
        return failure.exit_code
    except PermissionError as error:
        show_failure(Failure(f"{error.filename}: {error.strerror}", hint="Run this as root."))
        return ExitCode.USAGE


def main() -> None:
    # structlog imports rich wherever it is installed, as on Ubuntu 24.04: 70 modules for nothing.
    sys.modules["rich"] = None  # type: ignore[assignment]
    sys.exit(invoke(sys.argv[1:]))
