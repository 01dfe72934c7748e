"""Steps for the temporary disk: a swap file, if it fits there, and kubelet's directory."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.config.model.kubelet import KubeletDisk
from aks_node_agent.config.model.node import NodeConfig
from aks_node_agent.engine.ledger import LOSS_WHEN_STOPPED
from aks_node_agent.engine.retry import STARTUP
from aks_node_agent.engine.step import Change, PlanItem, Warn
from aks_node_agent.engine.units import Unit, command_line, drop_in, unit_file
from aks_node_agent.host.facts import Facts
from aks_node_agent.host.machine import Host
from aks_node_agent.host.systemd import KUBELET_DISK_UNIT, KUBELET_UNIT, SWAP_UNIT, Systemd
from aks_node_agent.phases.os.shared import AFTER_TEMPORARY_DISK, script

_KIB_PER_UNIT = 1000
"""AgentBaker reads `swap_file_size` in these units."""
_KIB_NOT_COUNTED = 128
"""The most that /proc/swaps leaves out: the header and a partial page, of up to 64 KiB each."""

_KUBELET_DISK_MOUNT = " /aks/kubelet /var/lib/kubelet "
_MOUNTS = "/proc/self/mountinfo"


def swap(config: NodeConfig) -> Iterator[PlanItem]:
    linux = config.custom_linux_os_config
    if not (linux.enable_swap_config and linux.swap_file_size):
        return
    yield (maker := script("aks-swapfile.sh"))
    kib = linux.swap_file_size * _KIB_PER_UNIT
    yield unit_file(
        SWAP_UNIT,
        {
            "Unit": {
                "Description": "Swap file",
                **AFTER_TEMPORARY_DISK,
                "Before": KUBELET_UNIT,
            },
            "Service": {
                "Type": "oneshot",
                "RemainAfterExit": "yes",
                "ExecStart": command_line(maker.path, "start", str(kib)),
                "ExecStopPost": command_line(maker.path, "stop"),
            },
            "Install": {"WantedBy": "multi-user.target"},
        },
    )
    yield _SwapUnit(SWAP_UNIT, kib=kib, code=ExitCode.SWAP_CREATE)


@dataclass(frozen=True, kw_only=True)
class _SwapUnit(Unit):
    """The swap unit's step, which also checks the size in /proc/swaps and reports a full disk."""

    kib: int

    batched: ClassVar[bool] = False

    def diff(self, host: Host) -> Change | None:
        sizes = re.findall(r"/swapfile\s+file\s+(\d+)", host.files.text("/proc/swaps"))
        if any(0 <= self.kib - int(size) <= _KIB_NOT_COUNTED for size in sizes):
            return _reporting_no_space(host, super().diff(host))  # The script keeps such a file.
        change = _reporting_no_space(host, super().refresh(host))
        return (
            replace(change, disruption=LOSS_WHEN_STOPPED[SWAP_UNIT]) if change and sizes else change
        )


def _reporting_no_space(host: Host, change: Change | None) -> Change | None:
    if change is None:
        return None

    def apply() -> None:
        try:
            change.apply()
        except Failure as failure:
            if Systemd(host).state(SWAP_UNIT).exit_status != ExitCode.SWAP_NO_SPACE:
                raise
            hint = "Lower swap_file_size, or use a larger disk."
            raise Failure(failure.cause, ExitCode.SWAP_NO_SPACE, hint=hint) from failure

    return replace(change, apply=apply)


def kubelet_disk(config: NodeConfig, facts: Facts) -> Iterator[PlanItem]:
    if config.kubelet_config.kubelet_disk_type is not KubeletDisk.TEMP_DISK:
        if _KUBELET_DISK_MOUNT in facts.text(_MOUNTS):
            yield Warn(
                "kubelet's directory is still on the temporary disk: it moves only at a boot"
            )
        return
    if config.pre_provision_only:  # An image holds no temporary disk.
        return
    yield (mounter := script("aks-kubelet-disk.sh"))
    save = command_line(mounter.path, "save")
    yield unit_file(
        KUBELET_DISK_UNIT,
        {
            "Unit": {
                "Description": "kubelet's directory on the temporary disk",
                **AFTER_TEMPORARY_DISK,
            },
            "Service": {
                "Type": "oneshot",
                "RemainAfterExit": "yes",
                "ExecStart": command_line(mounter.path, "start"),
                # Nothing is unmounted: running pods keep their volumes until the next boot.
                "ExecStop": save,
            },
            "Install": {"WantedBy": "multi-user.target"},
        },
    )
    yield drop_in(
        KUBELET_UNIT,
        "10-bindmount.conf",
        {"Unit": {"Requires": KUBELET_DISK_UNIT, "After": KUBELET_DISK_UNIT}},
    )
    # Named to come after 10-command.conf, which may clear the earlier steps.
    yield drop_in(KUBELET_UNIT, "10-save-credentials.conf", {"Service": {"ExecStartPre": save}})
    yield _KubeletDiskUnit(KUBELET_DISK_UNIT, retry=STARTUP)


class _KubeletDiskUnit(Unit):
    batched: ClassVar[bool] = False

    def diff(self, host: Host) -> Change | None:
        change = super().diff(host)
        mounted = _KUBELET_DISK_MOUNT in host.files.text(_MOUNTS)
        if change and not (mounted or Systemd(host).state(self.name).running):
            return replace(change, disruption="pods lose the volumes that are on the OS disk")
        return change
