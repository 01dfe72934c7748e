"""Reads the journal. Whoever may not read it, or has none, gets no lines."""

from aks_node_agent.host.commands import ProgramMissing
from aks_node_agent.host.machine import Host

OWN_LINES = "SYSLOG_IDENTIFIER=aks-node-agent"
"""Also matches `apply` and `provision`, which run outside the unit."""
_KERNEL_LINES = 20_000


def read_journal(
    host: Host, *matches: str, lines: int, output: str = "short-iso-precise", this_boot: bool = True
) -> list[str]:
    options = ("--quiet", f"--output={output}", f"--lines={lines}", *["--boot"] * this_boot)
    try:
        return host.run(
            "journalctl", *options, *matches, timeout=15, check=False
        ).stdout.splitlines()
    except ProgramMissing:
        return []


def gpu_driver_lines(host: Host, *, this_boot: bool = True) -> list[str]:
    """What NVIDIA's kernel modules have said, Xid errors included."""
    # Not --grep, which systemd may be built without.
    lines = read_journal(host, "_TRANSPORT=kernel", lines=_KERNEL_LINES, this_boot=this_boot)
    return [line for line in lines if "NVRM" in line or "nvidia" in line.lower()]
