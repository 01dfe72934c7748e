"""What containerd and kubelet have to agree on: the cgroup driver and the slice they run in."""

from collections.abc import Iterator

from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.config.model import NodeConfig, kubelet_file_settings
from aks_node_agent.engine.outline import Item
from aks_node_agent.host.facts import Facts
from aks_node_agent.steps.file import File
from aks_node_agent.steps.unit_file import drop_in, unit_file

_SYSTEM_SLICE = "system.slice"
_RESERVED_SLICE = "kubereserved.slice"


def steps(config: NodeConfig, facts: Facts) -> Iterator[Item]:
    _reserved(config, facts, "--system-reserved-cgroup", "systemReservedCgroup", _SYSTEM_SLICE)
    if slice_of_daemons(config, facts) == _RESERVED_SLICE:
        accounting = {"CPUAccounting": "yes", "MemoryAccounting": "yes"}
        description = {"Description": "kubelet and containerd", "Before": "slices.target"}
        yield unit_file(_RESERVED_SLICE, {"Unit": description, "Slice": accounting})
    yield from slice_drop_in("containerd.service", config, facts)


def slice_drop_in(unit: str, config: NodeConfig, facts: Facts) -> Iterator[File]:
    if (name := slice_of_daemons(config, facts)) != _SYSTEM_SLICE:
        yield drop_in(unit, "10-kubereserved-slice.conf", {"Service": {"Slice": name}})


def slice_of_daemons(config: NodeConfig, facts: Facts) -> str:
    allowed = (_RESERVED_SLICE, _SYSTEM_SLICE)
    stated = _reserved(config, facts, "--kube-reserved-cgroup", "kubeReservedCgroup", *allowed)
    return stated or _SYSTEM_SLICE


def managed_by_systemd(config: NodeConfig, facts: Facts) -> bool:
    if driver := _kubelet_setting(config, "--cgroup-driver", "cgroupDriver"):
        return driver == "systemd"
    stated = config.needs_cgroupv2
    return facts.containerd_major >= 2 or (facts.cgroup_v2 if stated is None else stated)


def _reserved(config: NodeConfig, facts: Facts, flag: str, key: str, *allowed: str) -> str:
    name = _kubelet_setting(config, flag, key).removeprefix("/")
    if name and name not in allowed:
        raise Failure(
            f"kubelet's {key} is {name!r}, which this node does not have",
            ExitCode.KUBELET_START,
            hint=f"Use {' or '.join(allowed)}.",
        )
    if name and not facts.cgroup_v2:
        raise Failure(f"kubelet's {key} needs cgroup v2", ExitCode.KUBELET_START)
    return name


def _kubelet_setting(config: NodeConfig, flag: str, key: str) -> str:
    kubelet = config.kubelet_config
    in_file = kubelet_file_settings(config) if kubelet.enable_kubelet_config_file else {}
    return kubelet.kubelet_flags.get(flag) or str(in_file.get(key, ""))
