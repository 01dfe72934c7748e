"""`mig apply` as a whole process, on simulated H100 cards whose mutating calls take time."""

import re
import subprocess
import sys
import time

from tests import nvml_sim
from tests.bench.fake_node import scratch
from tests.bench.figures import Figure, alternate, column
from tests.rig.support import RigError
from tests.support.nvml import SimulatedGpus

LATENCY = 0.1
SEVEN = ",".join(["MIG1g"] * 7)
_CALLS_FOR_SEVEN = 15  # the mode, then a GPU instance and a compute instance seven times
# The command's own entry point, but on an empty root with no programs: it can reach no real unit.
_AGENT = """
import atexit, functools, pathlib, sys
from aks_node_agent import cli
from aks_node_agent.host.commands import ProgramMissing
from aks_node_agent.host.machine import Host

def nothing_installed(command):
    raise ProgramMissing(command.argv[0])

host = Host(pathlib.Path(sys.argv.pop(1)), runner=nothing_installed)
cli.invoke = functools.partial(cli.invoke, host=host)
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text()))
cli.main()
"""


def concurrent(rounds=7):
    yield from _fill(rounds, serialised=False, floor=_CALLS_FOR_SEVEN * LATENCY, at_most=1.15)


def serialised(rounds=3):
    yield from _fill(rounds, serialised=True, floor=8 * _CALLS_FOR_SEVEN * LATENCY, at_most=1.08)


def change(rounds=1):
    with scratch() as directory:
        nvml = simulator(directory)
        nvml.init(count=8)
        apply(nvml, "MIG3g,MIG2g,MIG1g,MIG1g")
        calls = apply(nvml, "MIG3g,MIG2g,MIG2g")["calls"]
    yield Figure("3g+2g+1g+1g to 3g+2g+2g on 8 GPUs: mutating calls", "", [calls], exactly=48)


def simulator(directory):
    return SimulatedGpus(nvml_sim.build(directory), directory / "nvml-state")


def apply(nvml, layout):
    nvml.calls(clear=True)
    command = [sys.executable, "-c", _AGENT, nvml.path.parent, "mig", "apply", layout]
    start = time.perf_counter()
    done = subprocess.run(command, env=nvml.environment, capture_output=True, text=True)
    elapsed = time.perf_counter() - start
    if done.returncode or {len(held) for held in nvml.layouts()} != {len(layout.split(","))}:
        raise RigError(f"`mig apply {layout}` did not partition every GPU:\n{done.stderr}")
    kibibytes = int(re.search(r"VmHWM:\s*(\d+)", done.stdout)[1])
    return {"seconds": elapsed, "calls": len(nvml.calls()), "MiB": kibibytes / 1024}


def _fill(rounds, *, serialised, floor, at_most):
    with scratch() as directory:
        nvml = simulator(directory)

        def fill():
            nvml.init(count=8)
            nvml.latency("mutating", LATENCY, serialised=serialised)
            return apply(nvml, SEVEN)

        nvml.init(count=1)
        apply(nvml, SEVEN)  # leaves the byte code
        (runs,) = alternate(rounds, fill)
    yield Figure("`mig apply`, 8 GPUs, 7 x 1g", "s", column(runs, "seconds"), [floor], at_most)
    yield Figure("Mutating calls", "", column(runs, "calls"), exactly=8 * _CALLS_FOR_SEVEN)
