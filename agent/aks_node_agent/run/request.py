"""Turns what a caller asks for into a validated assignment. Nothing here changes the machine."""

import contextlib
from dataclasses import dataclass, replace

from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.config.model import secrets_of
from aks_node_agent.config.redaction import Redactor
from aks_node_agent.host import imds
from aks_node_agent.host.machine import Host
from aks_node_agent.payload import sources
from aks_node_agent.payload.document import Document
from aks_node_agent.payload.reader import read
from aks_node_agent.report.verdict import BASE_COMPLETE
from aks_node_agent.run import accepted
from aks_node_agent.run.accepted import Assignment
from aks_node_agent.run.identity import is_ours, saved_identity
from aks_node_agent.run.switch import upstream_payload

_IMDS_PATIENCE_WITH_SAVED_FACTS = 10


@dataclass(frozen=True)
class Request:
    document: Document | None = None
    """None means the payload that the node has, or else the one that it can find."""
    mig_layout: tuple[str, ...] = ()
    force: bool = False
    discovered: bool = False


def discover(host: Host) -> Document | None:
    identity = saved_identity(host)
    after = identity.payloads_after if identity else None
    if not is_ours(host):  # On an image that AgentBaker baked, older files are the bake's.
        after = max(filter(None, (after, host.files.modified(BASE_COMPLETE))), default=None)
    return sources.find(host, written_after=after)


def resolve(host: Host, request: Request, redactor: Redactor) -> Assignment:
    saved = accepted.load(host, "accepted") or accepted.load(host, "candidate")
    if saved:
        with contextlib.suppress(Failure):  # one that was kept through an outage may be bad
            redactor.learn(secrets_of(saved.config))
    if request.document:
        assignment = Assignment(request.document, request.mig_layout, None, request.discovered)
    elif saved:
        assignment = replace(saved, mig_layout=request.mig_layout or saved.mig_layout)
    elif document := upstream_payload(host) or discover(host):
        assignment = Assignment(document, request.mig_layout, discovered=True)
    else:
        raise Failure(
            "this node has no payload yet",
            ExitCode.BAD_INPUT,
            hint="Name a payload file.",
        )
    reading = read(assignment.document, assignment.amend)
    redactor.learn(secrets_of(reading.config))
    assignment = replace(assignment, warnings=tuple(map(str, reading.warnings)))
    for text in assignment.warnings:
        host.warn(text)
    return replace(assignment, instance=_instance(host, saved.instance if saved else None))


def _instance(host: Host, saved: imds.InstanceMetadata | None) -> imds.InstanceMetadata | None:
    if not saved:
        return imds.instance(host)
    try:
        return imds.instance(host.within(_IMDS_PATIENCE_WITH_SAVED_FACTS))
    except Failure as failure:
        host.warn(f"{failure.cause}; using what IMDS said before")
        return saved
