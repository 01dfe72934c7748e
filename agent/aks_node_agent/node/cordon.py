"""Keeps new pods off the node while instances go, and lifts only a cordon that the agent set."""

from dataclasses import asdict, dataclass
from typing import Any

from aks_node_agent.config.failure import Failure, as_failure
from aks_node_agent.host import records
from aks_node_agent.host.facts import Facts
from aks_node_agent.host.kubernetes import CORDON_ANNOTATION, Node, is_cordoned_by_agent
from aks_node_agent.host.machine import Host
from aks_node_agent.node.payloads import load_accepted
from aks_node_agent.node.run import with_proxy

_API_SECONDS = 10
_LEASE_SECONDS = 60


@dataclass
class _Hold:
    """Says that the Node may be cordoned, and for whom. Only its annotation says that it is."""

    for_label: bool = False
    """The label's answer lifts it, so that it lasts through a kill or a reboot."""
    boot_id: str = ""
    until: float = 0
    """A waiting `apply` holds no lock, so it keeps moving this on. If it is killed, this passes."""


def cordon(host: Host, *, for_label: bool) -> None:
    """Cordon the Node. Only the label needs that to succeed: `apply` works in an API outage."""
    if not (node := Node.of(host.within(_API_SECONDS))):
        return
    if not (hold := _load(host)) or (for_label and not hold.for_label):
        records.CORDON.save(host, asdict(_Hold(for_label)))
    try:
        if node.update(_cordon_patch):
            host.progress("cordoned the Node")
    except Failure as failure:
        failure.cause = f"the Node cannot be cordoned: {failure.cause}"
        if for_label:
            raise
        host.warn(failure.cause)


def keep(host: Host) -> None:
    """Keep the cordon of an `apply` until its next try."""
    if (hold := _load(host)) and not hold.for_label:
        lease = _Hold(False, Facts(host).boot_id, host.clock.now() + _LEASE_SECONDS)
        records.CORDON.save(host, asdict(lease))


def lift(host: Host, *, label_in_control: bool, has_waited: bool) -> None:
    """Lift the cordon unless a change still needs it. If this fails, the next call tries again.

    `has_waited` says that the caller is the `apply` which has kept it.
    """
    if not (hold := _load(host)) or (hold.for_label and label_in_control):
        return
    if hold.boot_id == Facts(host).boot_id and host.clock.now() < hold.until and not has_waited:
        return
    try:
        with as_failure():
            if (node := Node.of(host.within(_API_SECONDS))) and node.update(uncordon_patch):
                host.progress("uncordoned the Node")
            records.CORDON.remove(host)
    except Failure as failure:
        host.progress(f"the Node stays cordoned for now: {failure.cause}")


def give_up(host: Host) -> None:
    """Lift the cordon of an `apply` that was interrupted."""
    if is_for_apply(host):
        accepted, _ = load_accepted(host)
        host = with_proxy(host, accepted.config) if accepted else host
        lift(host, label_in_control=False, has_waited=True)


def is_for_apply(host: Host) -> bool:
    return bool((hold := _load(host)) and not hold.for_label)


def uncordon_patch(node: dict[str, Any]) -> dict[str, Any]:
    if not is_cordoned_by_agent(node):
        return {}
    return {"spec": {"unschedulable": None}, "metadata": {"annotations": {CORDON_ANNOTATION: None}}}


def _cordon_patch(node: dict[str, Any]) -> dict[str, Any]:
    if node.get("spec", {}).get("unschedulable"):
        return {}
    annotations = {CORDON_ANNOTATION: "for a change of MIG layout"}
    return {"spec": {"unschedulable": True}, "metadata": {"annotations": annotations}}


def _load(host: Host) -> _Hold | None:
    return records.CORDON.load_as(host, _Hold)
