"""The labels and the annotation in which the agent answers the label nvidia.com/mig.config."""

import json
from dataclasses import dataclass
from typing import Any, Literal

STATE_LABEL = "nvidia.com/mig.config.state"
APPLIED_LABEL = "aks-node-agent/mig-applied"
STATUS_ANNOTATION = "aks-node-agent/mig-status"

_LONGEST_REASON = 2000


@dataclass(frozen=True)
class Answer:
    state: Literal["pending", "success", "failed"]
    reason: str = ""
    look_again: float | None = None
    """The seconds after which the answer may be another, though nothing has told the daemon."""


def answer_patch(node: dict[str, Any], answer: Answer, name: str, layout: str) -> dict[str, Any]:
    """Return the patch that makes the Node say this of the layout `name`, or {} if it does."""
    status = {"config": name, "layout": layout, "reason": answer.reason[:_LONGEST_REASON]}
    applied = name if name and answer.state == "success" else None
    return _patch(node, answer.state, applied, json.dumps(status))


def withdrawal_patch(node: dict[str, Any], *, with_state: bool) -> dict[str, Any]:
    return _patch(node, None if with_state else state_of(node), None, None)


def state_of(node: dict[str, Any]) -> str | None:
    state: str | None = node["metadata"].get("labels", {}).get(STATE_LABEL)
    return state


def _patch(
    node: dict[str, Any], state: str | None, applied: str | None, status: str | None
) -> dict[str, Any]:
    wanted = {
        "labels": {STATE_LABEL: state, APPLIED_LABEL: applied},
        "annotations": {STATUS_ANNOTATION: status},
    }
    present = node["metadata"]
    is_there = all(
        present.get(kind, {}).get(key) == value
        for kind, values in wanted.items()
        for key, value in values.items()
    )
    return {} if is_there else {"metadata": wanted}
