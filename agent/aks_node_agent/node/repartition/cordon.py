"""Keeps new pods off the node while instances go, and lifts only a cordon that the agent set."""

from typing import Any

from aks_node_agent.config.failure import Failure, as_failure
from aks_node_agent.host import records
from aks_node_agent.host.kubernetes import CORDON_ANNOTATION, Node, is_cordoned_by_agent
from aks_node_agent.host.machine import Host
from aks_node_agent.node.payloads import load_accepted
from aks_node_agent.node.repartition import waiting_apply
from aks_node_agent.node.run import with_proxy

_API_SECONDS = 10


def cordon(host: Host, *, for_label: bool) -> None:
    """Cordon the Node. Only the label needs that to succeed: `apply` works in an API outage."""
    if not (node := Node.of(host.within(_API_SECONDS))):
        return
    # The record says that the Node may be cordoned. Only its annotation says that it is.
    if (held_for_label := _is_for_label(host)) is None or (for_label and not held_for_label):
        records.CORDON.save(host, {"for_label": for_label})
    try:
        if node.update(_cordon_patch):
            host.progress("cordoned the Node")
    except Failure as failure:
        failure.cause = f"the Node cannot be cordoned: {failure.cause}"
        if for_label:
            raise
        host.warn(failure.cause)


def lift(host: Host, *, label_in_control: bool) -> None:
    """Lift the cordon unless a change still needs it. If this fails, the next call tries again.

    The label's cordon is left to the label's answer, so that it lasts through a kill or a reboot.
    """
    for_label = _is_for_label(host)
    if for_label is None or (for_label and label_in_control) or waiting_apply.is_alive(host):
        return
    try:
        with as_failure():
            if (node := Node.of(host.within(_API_SECONDS))) and node.update(uncordon_patch):
                host.progress("uncordoned the Node")
            records.CORDON.remove(host)
    except Failure as failure:
        host.progress(f"the Node stays cordoned for now: {failure.cause}")


def give_up(host: Host, ticket: str) -> None:
    """Lift the cordon of an `apply` that was interrupted."""
    if waiting_apply.holds_turn(host, ticket):
        waiting_apply.cancel(host)
    if is_for_apply(host):
        accepted, _ = load_accepted(host)
        host = with_proxy(host, accepted.config) if accepted else host
        lift(host, label_in_control=False)


def is_for_apply(host: Host) -> bool:
    return _is_for_label(host) is False


def uncordon_patch(node: dict[str, Any]) -> dict[str, Any]:
    if not is_cordoned_by_agent(node):
        return {}
    return {"spec": {"unschedulable": None}, "metadata": {"annotations": {CORDON_ANNOTATION: None}}}


def _cordon_patch(node: dict[str, Any]) -> dict[str, Any]:
    if node.get("spec", {}).get("unschedulable"):
        return {}
    annotations = {CORDON_ANNOTATION: "for a change of MIG layout"}
    return {"spec": {"unschedulable": True}, "metadata": {"annotations": annotations}}


def _is_for_label(host: Host) -> bool | None:
    return records.CORDON.load(host, lambda it: bool(it["for_label"]))
