"""scripts/vm: the rig as a tool."""

import fcntl
import os
import select
import signal
import sys
from contextlib import contextmanager

import click

from tests.nvml_sim.simctl import CARDS
from tests.rig import payloads
from tests.rig.cache import holder
from tests.rig.cluster import kubectl_command
from tests.rig.display import follow_agent, tidy_exit
from tests.rig.gpus import GPU_SLOTS, NVSWITCH_SLOTS
from tests.rig.rig import ANY_SIZE, RUN_DIRECTORY, open_rig
from tests.rig.ssh import Ssh
from tests.rig.support import CHECKOUT, RigError, say

KEEPER_FILE = CHECKOUT / ".venv" / "vm.pid"
"""Locked by the process that keeps this checkout's VM running."""
PASS_THROUGH = {"ignore_unknown_options": True, "allow_interspersed_args": False}


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.pass_context
def vm(context):
    """A throwaway node in a VM, with a real cluster for it to join."""
    context.with_resource(tidy_exit())


@vm.command()
@click.option("--payload", type=click.File("rb"), help="The user data; the demo's by default.")
@click.option("--gpu", type=click.Choice([*CARDS, "none"]), default="h100-80gb", show_default=True)
@click.option("--count", type=click.IntRange(0, len(GPU_SLOTS)), default=2, show_default=True)
@click.option("--nvswitches", type=click.IntRange(0, len(NVSWITCH_SLOTS)), default=0)
@click.option("--vm-size", default=ANY_SIZE, help="The size that IMDS reports.")
@click.option("--start/--no-start", default=True, help="Whether to start the agent.")
@click.option("--kvm", is_flag=True, help="Use KVM in place of software emulation.")
def up(payload, gpu, start, kvm, **options):
    """Boot the VM, start the agent, and return when it has reached a final state.

    A JSON payload gets the cluster's address, CA, token and version where it lacks them.
    """
    content = payload.read() if payload else None
    if _keeper():
        raise RigError("The VM is already up. `scripts/vm down` ends it.")
    with _in_background() as release_caller, open_rig(kvm) as rig:
        user_data = payloads.DEMO if content is None else payloads.completed(content, rig.cluster)
        node = rig.boot(user_data, gpu=None if gpu == "none" else gpu, **options)
        if start:
            status = follow_agent(node)
            say(f"The agent is {status['state']}. {status['error'] or ''}")
        say("The VM is up until `scripts/vm down`.")
        release_caller()
        signal.pause()


@vm.command(context_settings=PASS_THROUGH)
@click.argument("command", nargs=-1)
def ssh(command):
    """Run a shell command as root, or open a shell."""
    _become([*_ssh().command(), *command])


@vm.command(context_settings=PASS_THROUGH, add_help_option=False)
@click.argument("arguments", nargs=-1)
def kubectl(arguments):
    """Run kubectl as the cluster's administrator."""
    _require_up()
    _become([*kubectl_command(RUN_DIRECTORY), *arguments])


@vm.command()
def reboot():
    """Reboot the VM, and return when SSH is back."""
    _ssh().reboot()


@vm.command()
def down():
    """End the VM and the cluster."""
    if pid := _keeper():
        process = os.pidfd_open(pid)
        signal.pidfd_send_signal(process, signal.SIGTERM)
        select.select([process], [], [])


def _ssh():
    _require_up()
    return Ssh(RUN_DIRECTORY)


def _require_up():
    # While the keeper still queues, the VM that runs is somebody else's.
    if not (pid := _keeper()) or holder("vm") != pid:
        raise RigError("No VM is up. `scripts/vm up` starts one.")


def _become(command):
    os.execvp(command[0], command)


def _keeper():
    """The id of the process that keeps the VM, or None."""
    with KEEPER_FILE.open("a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return int(KEEPER_FILE.read_text())
    return None


@contextmanager
def _in_background():
    """Run the block in a child. The caller waits until the child calls the yielded function."""
    released, release = os.pipe()
    if child := os.fork():
        os.close(release)
        try:
            sys.exit(0 if os.read(released, 1) else 1)
        except KeyboardInterrupt:
            os.kill(child, signal.SIGTERM)
            os.waitpid(child, 0)
            raise

    def release_caller():
        null = os.open(os.devnull, os.O_RDWR)
        for standard_stream in (0, 1, 2):
            os.dup2(null, standard_stream)
        os.write(release, b".")  # Raises, and so ends the VM, if the caller has been killed.

    os.close(released)
    os.setsid()
    with KEEPER_FILE.open("w") as file:
        print(os.getpid(), file=file, flush=True)
        fcntl.flock(file, fcntl.LOCK_EX)
        yield release_caller


if __name__ == "__main__":
    vm(prog_name="scripts/vm")
