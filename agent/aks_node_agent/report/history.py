"""The status with which each of the last few runs ended. Unlike /run, it outlives a reboot."""

from aks_node_agent.engine import store
from aks_node_agent.host.machine import Host
from aks_node_agent.report.status import Status

_KEPT = 5


def keep_run(host: Host, status: Status) -> None:
    records = run_records(host)
    number = int(records[-1].removeprefix("runs/")) + 1 if records else 1
    store.save(host, f"runs/{number:06}", status.as_json())
    for name in records[: 1 - _KEPT]:
        host.files.remove(store.record_path(host, name))


def last_run(host: Host) -> Status | None:
    records = run_records(host)
    return store.load(host, records[-1], Status.from_json) if records else None


def run_records(host: Host) -> list[str]:
    paths = host.files.glob(store.record_path(host, "runs/" + "[0-9]" * 6))
    return [f"runs/{host.files.path(path).stem}" for path in paths]
