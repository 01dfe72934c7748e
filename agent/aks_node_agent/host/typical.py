"""A typical machine of each OS, for deciding what a node would get with no node at hand."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from aks_node_agent.host.commands import Command, ProgramMissing, Result
from aks_node_agent.host.facts import Facts
from aks_node_agent.host.machine import PACKAGED_COMMAND, Host

# Path, then as much of the content as the phases read.
_EVERY_OS = {
    "/proc/sys/kernel/hostname": "aks-node",
    "/sys/fs/cgroup/cgroup.controllers": "",
    "/run/systemd/resolve/resolv.conf": "",
    "/etc/ssh/sshd_config": "",
    "/usr/lib/systemd/system/containerd.service": "",
    # What only an AKS image has, and an option cannot do without.
    "/etc/systemd/system/aks-localdns-hosts-setup.timer": "",
    "/etc/systemd/system/reconcile-private-hosts.service": "",
}
_KERNEL = "/proc/sys/kernel/osrelease"
SYSTEMS = {
    "ubuntu-22.04": {
        "/etc/os-release": "ID=ubuntu\nVERSION_ID=22.04",
        _KERNEL: "5.15.0-1116-azure",
    },
    "ubuntu-24.04": {"/etc/os-release": "ID=ubuntu\nVERSION_ID=24.04", _KERNEL: "6.8.0-1058-azure"},
    "azurelinux-3": {
        "/etc/os-release": "ID=azurelinux\nVERSION_ID=3.0",
        _KERNEL: "6.6.96.2-1.azl3",
        "/etc/dnf/automatic.conf": "",
    },
}


@contextlib.contextmanager
def typical_facts(system: str) -> Iterator[Facts]:
    """Nothing in them comes from the machine that this runs on."""
    with tempfile.TemporaryDirectory(prefix="aks-node-agent-") as root:
        host = Host(Path(root), runner=_no_programs, pci_devices=tuple)
        for name, text in (_EVERY_OS | SYSTEMS[system]).items():
            path = host.files.path(name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        facts = Facts(host)
        facts.arch, facts.agent_command = "amd64", PACKAGED_COMMAND
        yield facts


def _no_programs(command: Command) -> Result:
    raise ProgramMissing(command.argv[0])
