"""What the health checks cost on an idle node with 8 GPUs."""

import os
import re
import subprocess
from collections import deque
from pathlib import Path

from aks_node_agent.daemon.loop import trim_heap
from tests import nvml_sim
from tests.bench.fake_node import fake_node
from tests.bench.figures import Figure
from tests.rig.support import RigError
from tests.support.device_plugin import DevicePlugin
from tests.support.nvidia import plug_gpus
from tests.support.nvml import SimulatedGpus
from tests.support.watched import INTERVAL

_PAYLOAD = {"gpu_config": {"gpu_instance_profile": "MIG1g", "enable_managed_gpu": True}}
_CHECKS = 10
_MANY_CHECKS = 1000


def cost(rounds=5):
    with fake_node() as node:
        nvml = _provision(node)

        def check(times):
            for _ in range(times):
                nvml.calls(clear=True)
                if (status := node.after(INTERVAL)).state != "ready" or not nvml.calls(reads=True):
                    raise RigError(f"No check has found the node ready: {status.headline}")

        def percent():
            before = _cpu_seconds()
            check(_CHECKS)
            return 100 * (_cpu_seconds() - before) / (_CHECKS * INTERVAL)

        samples = [percent() for _ in range(rounds)]
        yield Figure("Checks of 8 GPUs, 7 x 1g: share of one core", "%", samples, at_most=1)
        memory, handles = _held()
        check(_MANY_CHECKS)
        grown, opened = (now - then for now, then in zip(_held(), (memory, handles), strict=True))
        yield Figure("Growth over 1,000 checks: resident memory", "MiB", [grown], at_most=0.5)
        yield Figure("... open files and threads", "", [opened], exactly=0)


def _provision(node):
    nvml = SimulatedGpus(nvml_sim.build(node.directory), node.directory / "nvml-state")
    plugin = DevicePlugin(node, nvml)
    plug_gpus(node.machine, nvml, "h100-80gb", 8, nvswitches=4)
    node.deliver(_PAYLOAD)
    node.start()
    plugin.report()
    # Or what the stand-ins remember would look like a leak.
    node.machine.commands = node.api.requests = deque(maxlen=1)
    systemctl = node.machine.programs["systemctl"]

    def with_a_real_start(machine, command):
        subprocess.run(("systemctl", "--version"), capture_output=True, check=True)
        return systemctl(machine, command)

    node.machine.programs["systemctl"] = with_a_real_start
    return nvml


def _cpu_seconds():
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def _held():
    trim_heap()  # As the daemon does after each check.
    resident = re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())
    handles = sum(len(list(Path("/proc/self", kind).iterdir())) for kind in ("fd", "task"))
    return int(resident[1]) / 1024, handles
