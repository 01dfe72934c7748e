"""When each part of the run that provisioned the node happened, counted from the kernel's start."""

import contextlib
from dataclasses import dataclass
from typing import Any

from aks_node_agent.config.failure import Failure
from aks_node_agent.engine import store
from aks_node_agent.host.machine import Host
from aks_node_agent.host.systemd import AGENT_UNIT, Systemd
from aks_node_agent.report.status import Status

RECORD = "timeline"


@dataclass(frozen=True)
class Timeline:
    status: Status
    systemd_started: float = 0
    """0 where it is not known, as is the next."""
    agent_started: float = 0


def keep_timeline(host: Host, status: Status) -> None:
    """Later runs change little and push this one out of the history, so it is kept apart."""
    if host.files.exists(store.record_path(host, RECORD)):
        return
    record: dict[str, Any] = {"status": status.as_json()}
    with contextlib.suppress(Failure, ValueError, KeyError):
        boot = host.run("systemctl", "show", "--property=UserspaceTimestampMonotonic", "--value")
        record["systemd_started"] = int(boot.stdout) / 1e6
        start = "ExecMainStartTimestampMonotonic"
        shown = Systemd(host).properties(AGENT_UNIT, start)
        record["agent_started"] = int(shown[start]) / 1e6
    with contextlib.suppress(OSError):  # The node is no worse without it.
        store.save(host, RECORD, record)


def forget_timeline(host: Host) -> None:
    host.files.remove(store.record_path(host, RECORD))


def kept_timeline(host: Host) -> Timeline | None:
    return store.load(
        host, RECORD, lambda record: Timeline(Status.from_json(record.pop("status")), **record)
    )
