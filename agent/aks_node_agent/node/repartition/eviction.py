"""Evicts the pods that are in the way of a change, as far as the cluster allows."""

from collections.abc import Iterator, Sequence
from typing import Any

from aks_node_agent.config.failure import Failure, as_failure
from aks_node_agent.host.kubernetes import Node, is_daemon_set_pod
from aks_node_agent.host.machine import Host
from aks_node_agent.mig.model import Holder

_API_SECONDS = 60
_STATIC_POD_ID = "kubernetes.io/config.mirror"


def evict(host: Host, holders: Sequence[Holder], *, one_by_one: bool) -> str:
    """Ask once for the eviction of each holder's pod. Return what stands in the way, or ""."""
    try:
        with as_failure():
            if not (node := Node.of(host.within(_API_SECONDS))):
                raise Failure("kubelet has no credential")
            return "; ".join(dict.fromkeys(_evict(node, holders, one_by_one)))
    except Failure as failure:
        return f"no pod can be evicted: {failure.cause}"


def _evict(node: Node, holders: Sequence[Holder], one_by_one: bool) -> Iterator[str]:
    pods = {_uid_on_node(pod): pod for pod in node.pods()}
    lasting = {it: why for it in holders if (why := _why_it_stays(it, pods.get(it.pod)))}
    yield from lasting.values()
    # Such a GPU cannot change anyway, so its other pods would lose their work for nothing.
    blocked = {holder.gpu for holder in (lasting if one_by_one or not lasting else holders)}
    for uid in dict.fromkeys(it.pod for it in holders if it.gpu not in blocked):
        if (pod := pods.get(uid)) and not pod["metadata"].get("deletionTimestamp"):
            if refusal := node.evict(pod):
                yield f"the eviction of {_name(pod)} is refused: {refusal}"
            else:
                node.server.host.progress(f"evicted {_name(pod)}")


def _why_it_stays(holder: Holder, pod: dict[str, Any] | None) -> str:
    if not holder.pod:
        return f"{holder.name} cannot be evicted"
    if pod and _STATIC_POD_ID in pod["metadata"].get("annotations", {}):
        return f"{_name(pod)} is a static pod, and is not evicted"
    if pod and is_daemon_set_pod(pod):
        return f"{_name(pod)} belongs to a DaemonSet, and is not evicted"
    return ""


def _uid_on_node(pod: dict[str, Any]) -> str:
    """A static pod's mirror in the API has a UID of its own, and the real one in an annotation."""
    return str(pod["metadata"].get("annotations", {}).get(_STATIC_POD_ID, pod["metadata"]["uid"]))


def _name(pod: dict[str, Any]) -> str:
    return f"pod {pod['metadata']['namespace']}/{pod['metadata']['name']}"
