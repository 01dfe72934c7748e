"""What a run does to a FakeMachine, counted. Counts do not vary, so there is one round."""

import io
from contextlib import redirect_stderr
from unittest.mock import patch

from aks_node_agent.gpu.nvml import client
from tests.bench.fake_node import fake_node
from tests.bench.figures import Figure
from tests.bench.mig import simulator
from tests.rig.payloads import DEMO
from tests.rig.support import RigError
from tests.support import aks_image
from tests.support.nvidia import plug_gpus

_LOOKS = ("show", "is-enabled")


def first_run(rounds=1):
    with fake_node() as node:
        node.apply()
        yield from _programs("No GPU", node.machine)
    with fake_node() as node:
        aks_image.add_aks_units(node.machine)
        node.apply(aks_image.PAYLOAD)
        name = "No GPU, an AKS image's timers and exporters, localdns, secure bootstrap"
        yield from _programs(name, node.machine, at_most=25)
    with (
        fake_node() as node,
        patch.object(client, "_Child", wraps=client._Child) as children,
    ):
        plug_gpus(node.machine, simulator(node.directory), count=8, nvswitches=4)
        node.apply(DEMO)
        name = "8 x H100, driver and packages installed by the run"
        yield from _programs(name, node.machine, at_most=35)
        yield Figure("... NVML processes", "", [children.call_count])


def later_runs(rounds=1):
    with fake_node() as node:
        plug_gpus(node.machine, nvml := simulator(node.directory), count=8, nvswitches=4)
        node.apply(DEMO)
        yield _changes("`apply` again", node, nvml, lambda: node.run("apply"))
        node.reboot()
        with redirect_stderr(io.StringIO()):  # where the daemon logs with no journal
            later_boot = _changes("The daemon's start in a later boot", node, nvml, node.start)
    yield later_boot


def _programs(name, machine, at_most=None):
    yield Figure(f"{name}: programs run", "", [len(machine.commands)])
    yield Figure("... of them `systemctl`", "", [len(machine.ran("systemctl"))], at_most=at_most)
    yield Figure(
        "... of them `daemon-reload`", "", [len(machine.ran("systemctl", "daemon-reload"))]
    )


def _changes(name, node, nvml, work):
    """The status and the log are left out."""
    own = ("/run/aks-node-agent/", "/var/log/azure/")
    before = node.tree(but=own)
    node.machine.commands.clear()
    nvml.calls(clear=True)
    work()
    if node.status.state != "ready":
        raise RigError(f"{name} left the node {node.status.headline}")
    writes = {path for path, _ in before.items() ^ node.tree(but=own).items()}
    jobs = [argv for argv in node.machine.ran("systemctl") if argv[1] not in _LOOKS]
    total = len(writes) + len(jobs) + len(nvml.calls())
    return Figure(f"{name}: writes, reloads, restarts and GPU changes", "", [total], exactly=0)
