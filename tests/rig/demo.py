"""scripts/demo: a payload goes in, and a partitioned GPU node joins a real cluster."""

import time

import click

from tests.rig import payloads
from tests.rig.display import follow_agent, tidy_exit
from tests.rig.rig import open_rig
from tests.rig.support import RigError, progress, say

BUS_NAME = "com.microsoft.AksNodeAgent1"
READ_STATE = f"busctl get-property {BUS_NAME} /{BUS_NAME.replace('.', '/')} {BUS_NAME} State"
LAYOUT = ["3g.40gb", "2g.20gb", "1g.10gb", "1g.10gb"]


@click.command()
@click.option("--kvm", is_flag=True, help="Use KVM in place of software emulation.")
def demo(kvm):
    """Boot a VM with two simulated H100 cards, and let the agent make it a node."""
    start = time.monotonic()
    with tidy_exit(), open_rig(kvm) as rig:
        node = rig.boot(payloads.DEMO, gpu="h100-80gb", count=2)
        try:
            _demonstrate(node)
        except RigError:
            say(node.logs())
            raise
    click.echo(f"\nThe node joined with its GPUs partitioned. {time.monotonic() - start:.0f} s.")


def _demonstrate(node):
    status = follow_agent(node)
    _show("node", "aks-node-agent status", node.ssh.run("aks-node-agent status").stdout)
    _expect("The agent's state", status["state"], "ready")
    _expect("The simulator's partitions", node.gpus.layouts(), [LAYOUT, LAYOUT])

    _show("node", READ_STATE, on_the_bus := node.ssh(READ_STATE))
    _expect("The state on D-Bus", on_the_bus, 's "ready"')

    with progress("\nWaiting for the node to be Ready, and starting a pod on it"):
        node.wait_until_ready()
        node.run_pod("hello")
    for arguments in ("get nodes", "get pods -o wide"):
        _show("host", f"kubectl {arguments}", node.kubectl(*arguments.split()))


def _show(where, command, output):
    click.secho(f"\n{where}$ {command}", bold=True)
    click.echo(output.rstrip())


def _expect(subject, found, wanted):
    if found != wanted:
        raise RigError(f"{subject}: expected {wanted}, found {found}")


if __name__ == "__main__":
    demo(prog_name="scripts/demo")
