"""What the daemon does unasked: it picks up from wherever the saved state says the node is."""

from dataclasses import replace

from aks_node_agent.config.failure import Failure
from aks_node_agent.engine.events import NodeState, StateReached
from aks_node_agent.engine.ledger import Ledger
from aks_node_agent.host.machine import Host
from aks_node_agent.payload.document import Document
from aks_node_agent.report import verdict
from aks_node_agent.report.reporter import Reporter
from aks_node_agent.run import accepted, switch
from aks_node_agent.run.accepted import Assignment
from aks_node_agent.run.audit import audit
from aks_node_agent.run.drift import mend_ledger
from aks_node_agent.run.enforce import host_for
from aks_node_agent.run.identity import (
    claim_machine,
    leave_captured_image_behind,
    provisioned_by_others,
)
from aks_node_agent.run.preview import protect_workloads
from aks_node_agent.run.provisioning import enforce, provision, refuse
from aks_node_agent.run.request import Request, discover

# Short, so that a silent IMDS does not hide a file that arrives meanwhile. The daemon looks again.
_DISCOVERY_PATIENCE = 15


def resume(reporter: Reporter) -> None:
    host, status = reporter.host, reporter.status
    # A run starts with no warnings, so those of damaged state are also handed to it.
    warnings: list[str] = []
    noting = replace(host, warn=warnings.append)
    leave_captured_image_behind(noting)
    current, candidate = accepted.load(noting, "accepted"), accepted.load(noting, "candidate")
    book = Ledger.load(noting)
    for text in warnings:
        host.warn(text)
    if candidate and not current and candidate.awaits_imds(host):
        provision(reporter, Request(candidate.document, candidate.mig_layout))
    elif candidate and (current or not _superseded(host, candidate)):
        enforce(reporter, candidate, warnings)
    elif current and _calls_for_a_run(reporter, current, book):
        enforce(reporter, current, warnings)
    elif current:
        claim_machine(host)
        mend_ledger(host, current)
        audit(reporter, current, patient=status.state == "provisioning")
    elif switch.has_started_upstream(host):
        _enter(reporter, "observing", switch.HINT)
    elif provisioned_by_others(host):
        hint = "Something else provisioned this node. `aks-node-agent apply FILE` takes it over."
        _enter(reporter, "observing", hint)
    elif document := _look_for_payload(host):
        _provision_unless_upstream(reporter, document)
    else:
        _enter(reporter, "waiting-for-payload", "`aks-node-agent apply FILE` hands one over.")


def _calls_for_a_run(reporter: Reporter, current: Assignment, book: Ledger) -> bool:
    if reporter.status.state == "failed" or accepted.is_unfinished(reporter.host):
        return True
    if not book.changes:
        return False
    # A GPU fault has left work undone on a node that has since taken pods.
    try:
        protect_workloads(host_for(reporter.host, current.config), current, force=False)
    except Failure:
        return False
    return True


def _provision_unless_upstream(reporter: Reporter, document: Document) -> None:
    try:
        upstream = switch.is_upstream(reporter.host)
    except Failure as failure:
        refuse(reporter, document.source, failure)
        return
    if upstream:
        _enter(reporter, "observing", switch.HINT)
    else:
        provision(reporter, Request(document, discovered=True))


def _superseded(host: Host, candidate: Assignment) -> bool:
    """Someone whose first payload failed corrects it at its source and restarts the agent."""
    if not (candidate.discovered and verdict.recorded_exit_code(host)):
        return False
    if _look_for_payload(host) in (None, candidate.document):
        return False
    accepted.discard(host, "candidate")
    return True


def _look_for_payload(host: Host) -> Document | None:
    try:
        return discover(host.within(_DISCOVERY_PATIENCE))
    except Failure as failure:
        host.warn(failure.cause)
        return None


def _enter(reporter: Reporter, state: NodeState, hint: str) -> None:
    if (reporter.status.state, reporter.status.hint) != (state, hint):
        reporter.emit(StateReached(state, hint=hint))
