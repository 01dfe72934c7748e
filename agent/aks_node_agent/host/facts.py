"""Facts that phases read about a machine: this one, or a typical one of each OS.

Each fact is read at most once, when first asked for.
"""

import contextlib
import platform
import re
import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from aks_node_agent.host import records
from aks_node_agent.host.commands import Command, CommandResult, ProgramMissing
from aks_node_agent.host.distros import Distro, distro_of, os_release
from aks_node_agent.host.machine import PACKAGED_COMMAND, Host, agent_command
from aks_node_agent.host.systemd import KUBELET_UNIT, Systemd
from aks_node_agent.host.udev import PciDevice

if TYPE_CHECKING:
    from aks_node_agent.host.imds import InstanceMetadata

T = TypeVar("T")

SIGNATURE = "Written by aks-node-agent"
"""The comment that marks a file as ours, for files that we write only if the image has none."""

_CONTAINERD = "/usr/bin/containerd"
_containerd_majors: dict[object, int] = {}
"""A cache by root and file stamp: containerd is slow to start, and each phase has its own Facts."""

# Path, then as much of the content as the phases read.
_TYPICAL_FILES = {
    "/proc/sys/kernel/hostname": "aks-node",
    "/sys/fs/cgroup/cgroup.controllers": "",
    "/run/systemd/resolve/resolv.conf": "",
    "/etc/ssh/sshd_config": "",
    "/usr/lib/systemd/system/containerd.service": "",
    # Units that only an AKS image has, and that some options require.
    "/etc/systemd/system/aks-localdns-hosts-setup.timer": "",
    "/etc/systemd/system/reconcile-private-hosts.service": "",
}
_KERNEL_RELEASE = "/proc/sys/kernel/osrelease"
TYPICAL_SYSTEMS = {
    "ubuntu-22.04": {
        "/etc/os-release": "ID=ubuntu\nVERSION_ID=22.04",
        _KERNEL_RELEASE: "5.15.0-1116-azure",
    },
    "ubuntu-24.04": {
        "/etc/os-release": "ID=ubuntu\nVERSION_ID=24.04",
        _KERNEL_RELEASE: "6.8.0-1058-azure",
    },
    "azurelinux-3": {
        "/etc/os-release": "ID=azurelinux\nVERSION_ID=3.0",
        _KERNEL_RELEASE: "6.6.96.2-1.azl3",
        "/etc/dnf/automatic.conf": "",
    },
}


class Facts:
    def __init__(
        self, host: Host, instance: "InstanceMetadata | None" = None, *, unstarted: bool = False
    ) -> None:
        """`unstarted` is for a caller that has found a new node's kubelet stopped."""
        self._unstarted = unstarted
        self._host = host
        self.settings = host.settings
        self.instance = instance
        """This VM's metadata from IMDS; None outside Azure."""

    @cached_property
    def distro(self) -> Distro:
        return distro_of(self._host)

    @cached_property
    def os_version(self) -> str:
        return os_release(self._host).get("VERSION_ID", "")

    @cached_property
    def arch(self) -> str:
        return "arm64" if platform.machine() == "aarch64" else "amd64"

    @cached_property
    def agent_command(self) -> tuple[str, ...]:
        return agent_command()

    @cached_property
    def kernel(self) -> str:
        return self.text("/proc/sys/kernel/osrelease").strip()

    @cached_property
    def hostname(self) -> str:
        return self.text("/proc/sys/kernel/hostname").strip()

    @cached_property
    def boot_id(self) -> str:
        return self.text("/proc/sys/kernel/random/boot_id").strip()

    @cached_property
    def cgroup_v2(self) -> bool:
        return self.exists("/sys/fs/cgroup/cgroup.controllers")

    @cached_property
    def containerd_major(self) -> int:
        """Return containerd's major version: the installed one, or else this OS's AKS image's."""
        if not (stamp := self._host.files.stamp(_CONTAINERD)):
            return 1 if self.os_version == "22.04" else 2
        if (known := _containerd_majors.get((self._host.root, stamp))) is not None:
            return known
        said = self._host.run(_CONTAINERD, "--version", check=False).stdout
        if not (found := re.search(r" v?(\d+)\.\d", said)):
            return 1
        return _containerd_majors.setdefault((self._host.root, stamp), int(found[1]))

    @cached_property
    def pci_devices(self) -> tuple[PciDevice, ...]:
        return self._host.pci_devices()

    @property
    def gpus(self) -> tuple[PciDevice, ...]:
        return tuple(device for device in self.pci_devices if device.is_gpu)

    @property
    def nvswitches(self) -> tuple[PciDevice, ...]:
        return tuple(device for device in self.pci_devices if device.is_nvswitch)

    @cached_property
    def turned_mig_on(self) -> bool:
        """Return True if the agent has recorded that it turned MIG mode on for some GPU."""
        return bool(records.MIG_MODE.load(self._host, lambda record: record["turned_on"]))

    @cached_property
    def awaits_first_node_payload(self) -> bool:
        """Return True until this VM has accepted a payload that does more than prepare an image."""
        host = self._host
        if records.BASE_PREP_COMPLETE.exists(host) and not records.PROVISION_COMPLETE.exists(host):
            return True
        accepted = records.ACCEPTED, records.ACCEPTED_SPARE
        return not any(it.exists(host) or it.was_damaged(host) for it in accepted)

    @cached_property
    def is_live(self) -> bool:
        """Return True while kubelet is running."""
        systemd = Systemd(self._host)
        return systemd.booted and not (self._unstarted or systemd.state(KUBELET_UNIT).stopped)

    def exists(self, path: str) -> bool:
        return self._host.files.exists(path)

    def glob(self, pattern: str) -> list[str]:
        return self._host.files.glob(pattern)

    def text(self, path: str) -> str:
        return self._host.files.text(path)

    def has_record(self, record: records.Record) -> bool:
        return record.exists(self._host)

    def stored(self, record: records.Record, kind: type[T]) -> T | None:
        return record.load_as(self._host, kind)

    def image_has_unit(self, unit: str) -> bool:
        """Return True if the unit's file came with the image or a package, not from the agent."""
        return self.image_unit_text(unit) is not None

    def image_unit_text(self, unit: str) -> str | None:
        """Return the text of the unit's file, or None if there is none but the agent's."""
        directories = ("/etc/systemd/system", "/usr/lib/systemd/system", "/lib/systemd/system")
        paths = filter(self.exists, (f"{directory}/{unit}" for directory in directories))
        return next((text for text in map(self.text, paths) if SIGNATURE not in text), None)


@contextlib.contextmanager
def typical_facts(system: str) -> Iterator[Facts]:
    """Yield the Facts of a typical machine with this OS, without reading the real machine."""
    with tempfile.TemporaryDirectory(prefix="aks-node-agent-") as root:
        host = Host(Path(root), runner=_no_programs, pci_devices=tuple)
        for name, text in (_TYPICAL_FILES | TYPICAL_SYSTEMS[system]).items():
            path = host.files.path(name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        facts = Facts(host)
        facts.arch, facts.agent_command = "amd64", PACKAGED_COMMAND
        yield facts


def _no_programs(command: Command) -> CommandResult:
    raise ProgramMissing(command.argv[0])
