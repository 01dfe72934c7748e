"""The accepted payload, and the candidate that stands beside it while a run is unfinished."""

import base64
import contextlib
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from aks_node_agent.config.model import NodeConfig
from aks_node_agent.engine import store
from aks_node_agent.host import imds
from aks_node_agent.host.imds import InstanceMetadata, Nic
from aks_node_agent.host.machine import Host
from aks_node_agent.payload.document import Document

Slot = Literal["accepted", "candidate"]
_SPARE = "accepted-spare"
_UNFINISHED = "unfinished"
RECORDS = (_UNFINISHED, "candidate", _SPARE, "accepted")


@dataclass(frozen=True)
class Assignment:
    """All that a run works from. The payload is kept as it came, so later releases lose nothing."""

    document: Document
    mig_layout: tuple[str, ...] = ()
    """From `apply --mig-layout`; it takes the place of the payload's."""
    instance: InstanceMetadata | None = None
    discovered: bool = field(default=False, compare=False)
    """Found on the machine or in IMDS, not handed over by someone."""
    warnings: tuple[str, ...] = field(default=(), compare=False)
    """What was odd about it when it came, for a run that resumes to say again."""

    @cached_property
    def config(self) -> NodeConfig:
        from aks_node_agent.payload.reader import read_unvalidated

        # Not judged again: a later release's stricter rule must not disown a working node.
        return self.amend(read_unvalidated(self.document).config)

    def awaits_imds(self, host: Host) -> bool:
        """It was kept through an outage, and has yet to be judged and given its facts."""
        return not self.instance and bool(imds.address(host))

    def amend(self, config: NodeConfig) -> NodeConfig:
        if not self.mig_layout:
            return config
        gpu_config = replace(config.gpu_config, mig_profile_layout=self.mig_layout)
        return replace(config, gpu_config=gpu_config)


def load(host: Host, slot: Slot) -> Assignment | None:
    found = store.load(host, slot, _from_record)
    if not found and slot == "accepted" and (found := store.load(host, _SPARE, _from_record)):
        with contextlib.suppress(OSError):  # the spare serves until the disk can be written
            _copy(host, _SPARE, slot)
    return found


def accepted_config(host: Host) -> NodeConfig | None:
    accepted = load(host, "accepted")
    return accepted.config if accepted else None


def propose(host: Host, assignment: Assignment) -> None:
    record = {
        "source": assignment.document.source,
        "content": base64.b64encode(assignment.document.content).decode(),
        "mig_layout": assignment.mig_layout,
        "instance": asdict(assignment.instance) if assignment.instance else None,
        "discovered": assignment.discovered,
        "warnings": assignment.warnings,
    }
    store.save(host, "candidate", record)


def promote(host: Host) -> None:
    """One rename, so that there is an accepted payload at every moment."""
    if host.files.exists(candidate := store.record_path(host, "candidate")):
        host.files.rename(candidate, store.record_path(host, "accepted"))
    _copy(host, "accepted", _SPARE)


def discard(host: Host, slot: Slot) -> None:
    if slot == "accepted":
        host.files.remove(store.record_path(host, _SPARE))
    host.files.remove(store.record_path(host, slot))


def is_unfinished(host: Host) -> bool:
    """A run has begun, and the platform has yet to hear that it ended well."""
    return host.files.exists(store.record_path(host, _UNFINISHED))


def set_unfinished(host: Host, unfinished: bool) -> None:
    if not unfinished:
        host.files.remove(store.record_path(host, _UNFINISHED))
    elif not is_unfinished(host):
        store.save(host, _UNFINISHED, {})


def _copy(host: Host, name: str, to: str) -> None:
    content, path = host.files.read(store.record_path(host, name)), store.record_path(host, to)
    if content and content != host.files.read(path):
        host.files.write(path, content, 0o600)


def _from_record(record: dict[str, Any]) -> Assignment:
    return Assignment(
        Document(record["source"], base64.b64decode(record["content"], validate=True)),
        tuple(record["mig_layout"]),
        _instance_from(record["instance"]) if record["instance"] else None,
        record["discovered"],
        tuple(record.get("warnings", ())),
    )


def _instance_from(record: dict[str, Any]) -> InstanceMetadata:
    nics = tuple(Nic(nic["mac"], tuple(nic["ipv4"]), tuple(nic["ipv6"])) for nic in record["nics"])
    return InstanceMetadata(**{**record, "nics": nics})
