"""Brings back the accepted payload's partitions, which a reboot or a driver reload wipes.

This never takes the run lock: a run may be waiting for a unit that is ordered after it.
"""

import json

from aks_node_agent.config.failure import ExitCode, Failure, RebootRequired
from aks_node_agent.host.facts import Facts
from aks_node_agent.host.machine import Host
from aks_node_agent.phases import mig
from aks_node_agent.run import accepted, reboot


def rebuild(host: Host, *, only_empty: bool) -> None:
    """A failure is also left where the daemon's audit looks for the cause."""
    if not (assignment := accepted.load(host, "accepted")):
        return
    host.files.remove(_failure_path(host))
    try:
        facts = Facts(host, assignment.instance)
        mig.rebuild(host, assignment.config, facts, only_empty=only_empty)
    except Failure as failure:
        if isinstance(failure, RebootRequired) and not only_empty:
            # A deallocated VM can come back on other A100s, with MIG off.
            failure = reboot.reboot_before_kubelet(host, failure)
        record = {"cause": failure.cause, "code": failure.exit_code, "hint": failure.hint}
        host.files.write(_failure_path(host), json.dumps(record))
        raise failure from None


def rebuild_failure(host: Host) -> Failure | None:
    if not (content := host.files.read(_failure_path(host))):
        return None
    record = json.loads(content)
    return Failure(record["cause"], ExitCode(record["code"]), hint=record["hint"])


def _failure_path(host: Host) -> str:
    return f"{host.settings.run_dir}/rebuild-failure.json"
