"""Steps that start the image's unit which reports how long kubelet's TLS bootstrap takes."""

from collections.abc import Iterator
from datetime import datetime, timezone

from aks_node_agent.engine.actions import RunOnce
from aks_node_agent.engine.step import OnFailure, PlanItem
from aks_node_agent.engine.units import END_OF_RUN, Unit
from aks_node_agent.host import records
from aks_node_agent.host.facts import Facts
from aks_node_agent.host.machine import Host
from aks_node_agent.host.systemd import Systemd
from aks_node_agent.phases.os.shared import vm_id

_UNIT = "measure-tls-bootstrapping-latency.service"


def measure(facts: Facts) -> Iterator[PlanItem]:
    """Yield the steps that start the measurement. They belong right before kubelet's start."""
    if not facts.image_has_unit(_UNIT):
        return
    yield Unit(_UNIT, start=False, needed_by=END_OF_RUN, on_failure=OnFailure.WARN)
    if not facts.is_live:
        yield RunOnce(
            "bootstrap-latency",
            f"enable and start {_UNIT}",
            _start,
            (vm_id(facts),),
            on_failure=OnFailure.WARN,
        )


def _start(host: Host) -> None:
    # Local time with no zone, like the end time that the unit puts beside it.
    now = datetime.now(timezone.utc).astimezone().strftime("%Y-%m-%d %H:%M:%S.%f")[:-3]
    records.BOOTSTRAP_START_TIME.write(host, f"{now}\n")
    # Queued, since the unit runs until kubelet has its kubeconfig.
    Systemd(host).job("enable --now", _UNIT, wait=False)
