"""The status of past runs, which outlives a reboot: the last few, and the one that provisioned."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from aks_node_agent.host.machine import Host
from aks_node_agent.host.records import RUNS, TIMELINE, Record
from aks_node_agent.report.boot_times import BootTimes
from aks_node_agent.report.status import Status

_KEPT = 5


@dataclass(frozen=True)
class Timeline:
    """The run that provisioned the node. Times count from the kernel's start; 0 is unknown."""

    status: Status
    systemd_started: float = 0
    agent_started: float = 0


def keep_run(host: Host, status: Status) -> None:
    runs = run_records(host)
    number = int(host.files.path(runs[-1].name).stem) + 1 if runs else 1
    (RUNS / f"{number:06}.json").save(host, status.as_json())
    for record in runs[: 1 - _KEPT]:
        record.remove(host)


def last_run(host: Host) -> Status | None:
    runs = run_records(host)
    return runs[-1].load(host, Status.from_json) if runs else None


def run_records(host: Host) -> list[Record]:
    """Return the kept runs, the oldest first."""
    paths = host.files.glob(f"{RUNS.path(host)}/{'[0-9]' * 6}.json")
    return [RUNS / host.files.path(path).name for path in paths]


def keep_timeline(host: Host, status: Status, boot_times: Callable[[], BootTimes]) -> None:
    """Keep the first successful run apart, since later ones push it out of the history."""
    if TIMELINE.exists(host):
        return
    boot = boot_times()
    record = {"systemd_started": boot.systemd_started, "agent_started": boot.agent_started}
    with contextlib.suppress(OSError):  # The node is no worse without it.
        TIMELINE.save(host, {"status": status.as_json(), **record})


def kept_timeline(host: Host) -> Timeline | None:
    return TIMELINE.load_as(host, Timeline)
