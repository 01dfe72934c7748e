"""What the agent owns on the machine, how to audit or undo it, and the pending refreshes."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from aks_node_agent.config.failure import Failure
from aks_node_agent.engine.files import Absent, Lines, block_fingerprint, block_in
from aks_node_agent.engine.step import Claim, Step
from aks_node_agent.engine.units import Stopped
from aks_node_agent.host import records
from aks_node_agent.host.machine import Host
from aks_node_agent.host.systemd import KUBELET_DISK_UNIT, KUBELET_UNIT, SWAP_UNIT, Systemd

# Keyed by unit name, since a claim does not hold this text and older ledgers must be undone too.
LOSS_WHEN_STOPPED = {
    KUBELET_UNIT: "kubelet stops, so the node's pods are no longer looked after",
    KUBELET_DISK_UNIT: "pods lose the volumes that are on the temporary disk at the next boot",
    SWAP_UNIT: "what is swapped out has to fit into memory",
}


@dataclass(frozen=True)
class Owned:
    phase: str
    claim: Claim
    permanent: bool = False


@dataclass
class Ledger:
    """The claims that the agent owns, and the changes that may still trigger a refresh.

    `answered` holds the length of `changes` at each step's last refresh. A step's refresh is
    pending while a later entry matches its `triggered_by`. The ledger records the changes and not
    the triggered steps, because their phases may not be planned yet.
    """

    owned: dict[str, Owned] = field(default_factory=dict)
    changes: list[str] = field(default_factory=list)
    answered: dict[str, int] = field(default_factory=dict)

    def own(self, phase: str, step: Step) -> None:
        if claim := step.claim:
            self.owned[step.key] = Owned(phase, claim, step.permanent)

    def note_change(self, step: Step) -> None:
        self.changes.append(step.key)

    def pending_triggers(self, step: Step) -> list[str]:
        """Return the keys that match `triggered_by` and changed since the step's last refresh."""
        unanswered = self.changes[self.answered.get(step.key, 0) :]
        return [key for key in unanswered if any(fnmatchcase(key, it) for it in step.triggered_by)]

    def mark_refreshed(self, step: Step) -> None:
        self.answered[step.key] = len(self.changes)

    def clear_pending(self) -> None:
        """Forget the recorded changes, once every triggered step has been refreshed."""
        self.changes.clear()
        self.answered.clear()

    def as_record(self) -> dict[str, Any]:
        owned = {key: {**vars(it), "claim": vars(it.claim)} for key, it in self.owned.items()}
        return {"owned": owned, "changes": list(self.changes), "answered": dict(self.answered)}

    def save(self, host: Host) -> None:
        records.LEDGER.save(host, self.as_record())

    @classmethod
    def load(cls, host: Host) -> "Ledger":
        return records.LEDGER.load_as(host, cls) or cls()


class LedgerWriter:
    """Keeps the ledger on the disk ahead of the changes, with few writes."""

    def __init__(self, host: Host, ledger: Ledger) -> None:
        self._host, self._ledger = host, ledger
        self._saved = ledger.as_record()
        self._phase = ""
        self._expected: dict[str, Step] = {}
        self._covered: set[str] = set()
        """The keys of the expected changes that the saved ledger already holds."""

    @contextlib.contextmanager
    def expecting(self, phase: str, steps: Iterable[Step]) -> Iterator[None]:
        """Have each write in the block cover these steps' changes too, which then need none."""
        self._phase, self._expected = phase, {step.key: step for step in steps}
        try:
            yield
        except Failure:
            self._expected = {}
            with contextlib.suppress(OSError):  # The step's failure matters more.
                self.save()
            raise
        finally:
            self._expected, self._covered = {}, set()

    def save_before(self, *steps: Step) -> None:
        """Note these steps' changes, and return once the disk holds them."""
        for step in steps:
            self._ledger.note_change(step)
            self._expected.pop(step.key, None)
        keys = {step.key for step in steps}
        if not keys <= self._covered:
            self.save()
        self._covered -= keys

    def save(self) -> None:
        now = self._ledger
        # The expected changes come last, so that they are pending for every triggered step.
        ahead = Ledger(dict(now.owned), [*now.changes, *self._expected], now.answered)
        for step in self._expected.values():
            ahead.own(self._phase, step)
        if (record := ahead.as_record()) != self._saved:
            records.LEDGER.save(self._host, record)
            self._saved = record
        self._covered = set(self._expected)


def undo(claim: Claim) -> Step:
    match claim.kind:
        case "file" | "link":
            return Absent(claim.target)
        case "lines":
            return Lines(claim.target, ())
        case "unit":
            return Stopped(claim.target, LOSS_WHEN_STOPPED.get(claim.target, ""))
    raise ValueError(f"unknown kind of claim: {claim.kind}")


def drift_of(host: Host, claim: Claim) -> str:
    """Return "stopped", "removed" or "edited" if the machine differs from the claim, else ""."""
    files = host.files
    if claim.kind == "unit":
        wanted = claim.fingerprint == "running"
        return "stopped" if wanted and Systemd(host).state(claim.target).stopped else ""
    if (mode := files.mode(claim.target)) is None:
        return "removed"
    match claim.kind:
        case "link":
            found = files.link_target(claim.target)
        case "lines":
            found = block_fingerprint(block_in(files.text(claim.target)))
        case _:
            found = f"{mode:o}:{files.digest(claim.target)}"
    return "" if found == claim.fingerprint else "edited"
