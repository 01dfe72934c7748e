import pytest

from tests.reliability.campaign import Bench, InlineThread
from tests.support.nvidia import plug_gpus


@pytest.fixture
def bench(agent, nvml, monkeypatch):
    plug_gpus(agent.machine, nvml, "h100-80gb", 2, nvswitches=1)
    # One thing at a time, so that every run passes through the same states.
    agent.machine.configure(mig_concurrent=False)
    monkeypatch.setattr("aks_node_agent.engine.prefetch.Thread", InlineThread)
    bench = Bench(agent, nvml, monkeypatch)
    yield bench
    bench.close()
