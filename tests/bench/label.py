"""From `kubectl label` to `success`, with a real API server and simulated cards that take time."""

import time

from tests.bench import mig
from tests.bench.fake_node import scratch
from tests.bench.figures import Figure, alternate
from tests.rig.lone_daemon import lone_daemon
from tests.rig.support import RigError
from tests.support.labelled import STATE

_BEFORE = "MIG4g,MIG3g"


def to_success(rounds=7):
    with lone_daemon(gpus=8, health_interval=0) as node, scratch() as directory:
        alone = mig.simulator(directory)
        alone.init(count=8)
        mig.apply(alone, _BEFORE)
        for nvml in (node.nvml, alone):
            nvml.latency("mutating", mig.LATENCY)

        def by_label():
            start = time.perf_counter()
            state = node.label("7x1g")[STATE]
            elapsed = time.perf_counter() - start
            if state != "success" or node.nvml.layouts() != [["1g.10gb"] * 7] * 8:
                raise RigError(f"the label ended as {state}, with {node.nvml.layouts()}")
            node.label(None)
            return elapsed

        def by_command():
            elapsed = mig.apply(alone, mig.SEVEN)["seconds"]
            mig.apply(alone, _BEFORE)
            return elapsed

        labelled, applied = alternate(rounds, by_label, by_command)
    yield Figure("Label to `success`, 8 GPUs, 4g+3g to 7 x 1g", "s", labelled, applied)
    more = [one - other for one, other in zip(labelled, applied, strict=True)]
    yield Figure("More than `mig apply`", "s", more, at_most=2)
