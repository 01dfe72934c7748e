"""A swap file, on the temporary disk if it fits there."""

from collections.abc import Iterator
from dataclasses import replace

from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.config.model import NodeConfig
from aks_node_agent.engine.outline import Item
from aks_node_agent.engine.step import Change
from aks_node_agent.host.machine import Host
from aks_node_agent.host.systemd import KUBELET_UNIT, Systemd
from aks_node_agent.phases.os.shared import AFTER_TEMPORARY_DISK, script
from aks_node_agent.steps.unit import Unit, files_of
from aks_node_agent.steps.unit_file import command_line, unit_file

_UNIT = "aks-swapfile.service"
_KIB_PER_UNIT = 1000


def swap(config: NodeConfig) -> Iterator[Item]:
    linux = config.custom_linux_os_config
    if not (linux.enable_swap_config and linux.swap_file_size):
        return
    yield (maker := script("aks-swapfile.sh"))
    size = str(linux.swap_file_size * _KIB_PER_UNIT)
    yield unit_file(
        _UNIT,
        {
            "Unit": {
                "Description": "Swap file",
                **AFTER_TEMPORARY_DISK,
                "Before": KUBELET_UNIT,
            },
            "Service": {
                "Type": "oneshot",
                "RemainAfterExit": "yes",
                "ExecStart": command_line(maker.path, "start", size),
                "ExecStopPost": command_line(maker.path, "stop"),
            },
            "Install": {"WantedBy": "multi-user.target"},
        },
    )
    yield _SwapUnit(_UNIT, follows=files_of(_UNIT), code=ExitCode.SWAP_CREATE)


class _SwapUnit(Unit):
    """Reads the swap file back from the kernel, and tells a full disk from other failures."""

    def diff(self, host: Host) -> Change | None:
        return _explained(host, super().diff(host) if _swapping(host) else super().refresh(host))

    def refresh(self, host: Host) -> Change | None:
        change = _explained(host, super().refresh(host))
        if change and _swapping(host):
            return replace(change, disruption="what is swapped out has to fit into memory")
        return change


def _swapping(host: Host) -> bool:
    return "/swapfile " in host.files.text("/proc/swaps")


def _explained(host: Host, change: Change | None) -> Change | None:
    if change is None:
        return None

    def apply() -> None:
        try:
            change.apply()
        except Failure as failure:
            if Systemd(host).state(_UNIT).exit_status != ExitCode.SWAP_NO_SPACE:
                raise
            hint = "Lower swap_file_size, or use a larger disk."
            raise Failure(failure.cause, ExitCode.SWAP_NO_SPACE, hint=hint) from failure

    return replace(change, apply=apply)
