"""Tells the cluster of a problem, so that `kubectl` finds the one bad node among many."""

import contextlib
import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from aks_node_agent import __version__
from aks_node_agent.config.failure import Failure, as_failure
from aks_node_agent.config.text import excerpt
from aks_node_agent.engine.events import Problem
from aks_node_agent.host import records
from aks_node_agent.host.kubernetes import Node, timestamp
from aks_node_agent.host.machine import Host
from aks_node_agent.report.status import Status

CONDITION = "AksNodeAgentProblem"
VERSION_ANNOTATION = "aks-node-agent/version"
_TIMEOUT = 20
_EVENT_TIMEOUT = 5
_SECONDS_BETWEEN_EVENTS = 300

LayoutReason = Literal[
    "MigLayoutChanged",
    "MigLayoutPending",
    "MigLayoutRefused",
    "MigLayoutRolledBack",
    "MigLayoutFailed",
]


def tell_cluster(host: Host, status: Status) -> None:
    """Bring the Node's condition, Events and version up to date. Nothing is sent if they are."""
    host, problems = host.within(_TIMEOUT), [Problem(**it) for it in status.problems]
    with as_failure():
        if not (node := Node.of(host)) or not (found := node.read()):
            return
        code = f" (exit code {status.exit_code})" if status.exit_code else ""
        message = status.error + code if problems else "The node is as its payload describes."
        changed = _set_condition(node, found, problems, message)
        if changed and problems and all(problem.is_from_run for problem in problems):
            node.post_event(CONDITION, message)
        _post_faults(host, node, [problem for problem in problems if not problem.is_from_run])
        if found.get("metadata", {}).get("annotations", {}).get(VERSION_ANNOTATION) != __version__:
            node.patch_metadata(annotations={VERSION_ANNOTATION: __version__})


def post_layout_event(host: Host, reason: LayoutReason, message: str) -> None:
    """Post an Event about the MIG layout. One that the API server does not take is dropped."""
    with contextlib.suppress(Failure), as_failure():
        if node := Node.of(host.within(_EVENT_TIMEOUT)):
            is_normal = reason in ("MigLayoutChanged", "MigLayoutPending")
            node.post_event(reason, excerpt(message), warning=not is_normal)


def _set_condition(
    node: Node, found: dict[str, Any], problems: list[Problem], message: str
) -> bool:
    wanted = {
        "type": CONDITION,
        "status": str(bool(problems)),
        "reason": problems[0].reason if problems else "ProvisioningSucceeded",
        "message": message,
    }
    conditions = found.get("status", {}).get("conditions", [])
    old: dict[str, str] = next((it for it in conditions if it["type"] == CONDITION), {})
    if wanted.items() <= old.items():
        return False
    now = timestamp()
    since = old.get("lastTransitionTime", now) if old.get("status") == wanted["status"] else now
    times = {"lastHeartbeatTime": now, "lastTransitionTime": since}
    node.patch_status({"conditions": [wanted | times]})
    return True


@dataclass
class _Posted:
    times: dict[str, float] = field(default_factory=dict)
    """When the last Event of each reason was posted, in seconds since the boot."""
    standing: list[str] = field(default_factory=list)
    """The reasons that have held ever since their Event."""


def _post_faults(host: Host, node: Node, faults: list[Problem]) -> None:
    """Post one Event when a fault begins, but none within five minutes of that reason's last."""
    posted = records.POSTED_EVENTS.load_as(host, _Posted) or _Posted()
    before, now = asdict(posted), host.clock.now()
    reasons = dict.fromkeys(fault.reason for fault in faults)
    posted.standing = [reason for reason in posted.standing if reason in reasons]
    try:
        for reason in reasons:
            too_soon = now - posted.times.get(reason, -math.inf) < _SECONDS_BETWEEN_EVENTS
            if not (too_soon or reason in posted.standing):
                node.post_event(reason, "; ".join(f.message for f in faults if f.reason == reason))
                posted.times[reason] = now
                posted.standing.append(reason)
    finally:
        if asdict(posted) != before:
            with contextlib.suppress(OSError):
                records.POSTED_EVENTS.save(host, asdict(posted))
