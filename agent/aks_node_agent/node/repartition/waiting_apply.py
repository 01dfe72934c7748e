"""The record of the one `apply` that waits for busy slices. It holds no lock while it waits."""

from aks_node_agent.host import records
from aks_node_agent.host.machine import Host

_LEASE_SECONDS = 60


def renew(host: Host, ticket: str) -> None:
    records.WAITING_APPLY.save(host, {"ticket": ticket, "until": host.clock.now() + _LEASE_SECONDS})


def cancel(host: Host) -> None:
    if records.WAITING_APPLY.exists(host):
        records.WAITING_APPLY.remove(host)


def holds_turn(host: Host, ticket: str) -> bool:
    return records.WAITING_APPLY.load(host, lambda it: it["ticket"]) == ticket


def is_alive(host: Host) -> bool:
    """Return False if no `apply` waits, or if it was killed and so has not renewed its lease."""
    return bool(records.WAITING_APPLY.load(host, lambda it: host.clock.now() < it["until"]))
