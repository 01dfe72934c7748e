"""The node's status, and the file under /run that holds it for anyone to read."""

import json
from dataclasses import dataclass, field, fields
from typing import Any

from aks_node_agent.engine.events import NodeState, PhaseState
from aks_node_agent.host.machine import Host

SETTLED: tuple[NodeState, ...] = ("ready", "degraded", "failed", "observing")


@dataclass
class PhaseStatus:
    name: str
    state: PhaseState = "pending"
    seconds: float = 0.0
    detail: str = ""
    started: float | None = None
    """Seconds since the kernel started."""
    steps: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class Status:
    state: NodeState = "waiting-for-payload"
    exit_code: int = 0
    error: str = ""
    hint: str = ""
    will_retry: bool = False
    source: str = ""
    activity: str = ""
    warnings: list[str] = field(default_factory=list)
    drift: list[dict[str, Any]] = field(default_factory=list)
    phases: list[PhaseStatus] = field(default_factory=list)
    gpus: list[dict[str, Any]] = field(default_factory=list)

    @property
    def running_phase(self) -> PhaseStatus | None:
        return next((phase for phase in self.phases if phase.state == "running"), None)

    @property
    def headline(self) -> str:
        phase = self.running_phase
        parts = (self.state, phase.name if phase else "", self.error or self.activity)
        return ": ".join(filter(None, parts))

    def as_json(self) -> dict[str, Any]:
        return {**vars(self), "phases": [vars(phase) for phase in self.phases]}

    @classmethod
    def from_json(cls, given: dict[str, Any]) -> "Status":
        phases = [PhaseStatus(**_known(PhaseStatus, phase)) for phase in given["phases"]]
        return cls(**{**_known(cls, given), "phases": phases})


def _known(kind: type, given: dict[str, Any]) -> dict[str, Any]:
    # During an upgrade, two releases share the file.
    return {each.name: given[each.name] for each in fields(kind) if each.name in given}


def describe_drift(drift: dict[str, Any]) -> str:
    gpu = "" if drift.get("gpu") is None else f"GPU {drift['gpu']}"
    return ": ".join(
        filter(None, (drift.get("path") or drift.get("unit") or gpu, drift["problem"]))
    )


def status_path(host: Host) -> str:
    return f"{host.settings.run_dir}/status.json"


def doorbell_path(host: Host) -> str:
    """The socket on which the daemon hears that the status file has changed."""
    return str(host.files.path(f"{host.settings.run_dir}/doorbell"))


def read_status(host: Host) -> Status | None:
    """None if there is none, or a damaged one: the daemon then works it out anew."""
    try:
        return Status.from_json(json.loads(host.files.read(status_path(host)) or b""))
    except (ValueError, KeyError, TypeError):
        return None


def write_status(host: Host, status: Status) -> None:
    from aks_node_agent.host.datagram import send

    host.files.write(status_path(host), json.dumps(status.as_json()))
    send(doorbell_path(host), b"!", patience=0)
