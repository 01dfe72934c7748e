"""When the kernel, systemd and the units of the boot started, for the result and the timeline."""

from dataclasses import dataclass

from aks_node_agent.config.failure import Failure
from aks_node_agent.host.machine import Host
from aks_node_agent.host.systemd import AGENT_UNIT, KUBELET_UNIT, Systemd

_UNIT_STARTS = {
    "CloudInitLocalStartTime": "cloud-init-local.service",
    "CloudInitStartTime": "cloud-init.service",
    "CloudFinalStartTime": "cloud-final.service",
    "NetworkdStartTime": "systemd-networkd.service",
    "GuestAgentStartTime": "walinuxagent.service",
    "KubeletStartTime": KUBELET_UNIT,
}
_AZURE_LINUX_GUEST_AGENT = "waagent.service"
_START = "ExecMainStartTimestamp"
_TIMEOUT = 10


@dataclass(frozen=True)
class BootTimes:
    dates: dict[str, str]
    """By their names in provision.json. One that systemd lacks is empty."""
    systemd_started: float
    """Seconds since the kernel started, or 0 if unknown."""
    agent_started: float


def read_boot_times(host: Host) -> BootTimes:
    systemd = Systemd(host.within(_TIMEOUT))
    units = (*_UNIT_STARTS.values(), _AZURE_LINUX_GUEST_AGENT, AGENT_UNIT)
    try:
        shown = systemd.show(f"Id,{_START},{_START}Monotonic", units)
        manager = systemd.manager_properties("KernelTimestamp,UserspaceTimestampMonotonic")
    except (Failure, ValueError):  # These details must not hold the result back.
        shown, manager = {unit: {} for unit in units}, {}
    starts = {unit: it.get(_START, "").replace("n/a", "") for unit, it in shown.items()}
    dates = {name: starts[unit] for name, unit in _UNIT_STARTS.items()}
    dates["GuestAgentStartTime"] = dates["GuestAgentStartTime"] or starts[_AZURE_LINUX_GUEST_AGENT]
    return BootTimes(
        {"KernelStartTime": manager.get("KernelTimestamp", ""), **dates},
        int(manager.get("UserspaceTimestampMonotonic", 0)) / 1e6,
        int(shown[AGENT_UNIT].get(f"{_START}Monotonic", 0)) / 1e6,
    )
