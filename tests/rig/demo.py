"""scripts/demo: a payload goes in, a GPU node joins a real cluster, and a label repartitions it."""

import time

import click

from tests.rig import payloads
from tests.rig.display import follow_agent, tidy_exit
from tests.rig.node import PODS
from tests.rig.rig import open_rig
from tests.rig.support import RigError, progress, say

BUS_NAME = "com.microsoft.AksNodeAgent1"
READ_STATE = f"busctl get-property {BUS_NAME} /{BUS_NAME.replace('.', '/')} {BUS_NAME} State"
LAYOUT = ["3g.40gb", "2g.20gb", "1g.10gb", "1g.10gb"]
SLICE = "nvidia.com/mig-3g.40gb"
NEW_LAYOUT = "night"
LAYOUTS = """\
version: v1
mig-configs:
  night:
    - {devices: all, mig-enabled: true, mig-devices: {3g.40gb: 1, 4g.40gb: 1}}
"""


@click.command()
@click.option("--kvm", is_flag=True, help="Use KVM in place of software emulation.")
def demo(kvm):
    """Boot a VM with two simulated H100 cards, make it a node, and repartition it."""
    start = time.monotonic()
    tags = {"aks-node-agent-mig-control": "label"}
    files = {"/etc/aks-node-agent/mig.d/demo.yaml": LAYOUTS}
    with tidy_exit(), open_rig(kvm) as rig:
        node = rig.boot(payloads.DEMO, gpu="h100-80gb", count=2, tags=tags, files=files)
        try:
            _join(node)
            _repartition(node)
        except RigError:
            say(node.logs())
            raise
    click.echo(f"\nThe slices changed beside a running pod. {time.monotonic() - start:.0f} s.")


def _join(node):
    status = follow_agent(node)
    _show("node", "aks-node-agent status", node.ssh.run("aks-node-agent status").stdout)
    _expect("The agent's state", status["state"], "ready")
    _expect("The simulator's partitions", node.gpus.layouts(), [LAYOUT, LAYOUT])

    _show("node", READ_STATE, on_the_bus := node.ssh(READ_STATE))
    _expect("The state on D-Bus", on_the_bus, 's "ready"')

    with progress("\nWaiting for the node to be Ready, and starting a pod on a 3g slice"):
        node.wait_until_ready()
        node.wait_until_offered({"3g.40gb": 2, "2g.20gb": 2, "1g.10gb": 4})
        node.run_pod("trainer", resources={"limits": {SLICE: "1"}})
    _kubectl(node, "get nodes")
    _kubectl(node, "get pods -o wide")


def _repartition(node):
    held = _slices_of_3g(node)
    _show_allocatable(node)
    _kubectl(node, f"label node {node.name} nvidia.com/mig.config={NEW_LAYOUT}")
    with progress("\nWaiting for the agent's answer"):
        node.wait_for_layout(NEW_LAYOUT)
    _kubectl(node, "get nodes -L nvidia.com/mig.config,nvidia.com/mig.config.state")
    _show_allocatable(node)
    _kubectl(node, "get pods")
    _expect("The Node's slices", node.offered_slices(), {"3g.40gb": 2, "4g.40gb": 2})
    _expect("The 3g instances", _slices_of_3g(node), held)
    status = node.cluster.get(f"{PODS}/trainer")["status"]
    restarts = status["containerStatuses"][0]["restartCount"]
    _expect("The pod and its restarts", (status["phase"], restarts), ("Running", 0))


def _slices_of_3g(node):
    instances = (each for gpu in node.gpus.simctl("show")["gpus"] for each in gpu["instances"])
    return [each["uuid"] for each in instances if each["profile"] == "3g.40gb"]


def _show_allocatable(node):
    offered = (f"  nvidia.com/mig-{name}: {n}" for name, n in node.offered_slices().items())
    click.echo("\n".join(["\nThe Node's allocatable slices:", *offered]))


def _kubectl(node, arguments):
    _show("host", f"kubectl {arguments}", node.kubectl(*arguments.split()))


def _show(where, command, output):
    click.secho(f"\n{where}$ {command}", bold=True)
    click.echo(output.rstrip())


def _expect(subject, found, wanted):
    if found != wanted:
        raise RigError(f"{subject}: expected {wanted}, found {found}")


if __name__ == "__main__":
    demo(prog_name="scripts/demo")
