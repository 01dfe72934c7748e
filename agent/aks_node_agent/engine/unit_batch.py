"""The first try of several units' steps, with one `systemctl` call for each thing to read or do.

systemd orders the units that start together. Whatever is unusual is left to each unit's own step.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

from aks_node_agent.config.failure import Failure
from aks_node_agent.engine.units import Unit
from aks_node_agent.host.machine import Host
from aks_node_agent.host.systemd import Systemd, UnitState

_Error = Failure | OSError | str
"""What went wrong with a call, if anything: why it did not finish, or systemctl's words."""


@dataclass(frozen=True)
class Tried:
    """The outcome of a step's first try. `summary` is empty if it needed no change."""

    summary: str = ""
    failure: Callable[[], Failure | OSError] | None = None


class UnitBatch:
    """Reads the units when it is made. Those whose keys are in `pending` are to be refreshed.

    It goes by the enablement that systemd remembers, so end a run with `not_enabled`.
    """

    def __init__(self, host: Host, steps: Sequence[Unit], pending: Collection[str]) -> None:
        self._systemd = Systemd(host)
        self._verbs: dict[Unit, list[str]] = {}
        try:
            states = self._systemd.states(*(step.name for step in steps))
        except (Failure, OSError):
            return  # Each step meets this again, and has retries for it.
        # All or none, which keeps their order.
        if all(state.load == "loaded" and not state.needs_reset for state in states.values()):
            self._verbs = {it: _verbs(it, states[it.name], it.key in pending) for it in steps}

    @property
    def changes(self) -> dict[Unit, str]:
        return {step: step.summary(verbs) for step, verbs in self._verbs.items() if verbs}

    def apply(self) -> dict[Unit, Tried]:
        """Make the changes and read them back. Units after a failed call are not tried."""
        tried = {step: Tried() for step, verbs in self._verbs.items() if not verbs}
        called: list[Unit] = []
        suspects: list[Unit] = []
        error: _Error = ""
        for group in self._groups():
            called += group
            if error := self._call(group):
                suspects = group
                break
        try:
            states = self._systemd.states(*(step.name for step in called if step.start))
        except (Failure, OSError) as unread:
            # A call that ran into the deadline says more than the read that follows it.
            return tried | {step: self._failed(step, error or unread) for step in called}
        down = [step for step in called if step.start and step.is_down(states[step.name])]
        for step in called:
            explain = partial(self._systemd.failure, step.name, "does not stay up")
            tried[step] = Tried(self.changes[step], explain if step in down else None)
        # A failed call does not say for which unit it failed, but their states do.
        culprits = [step for step in suspects if step in down] or suspects
        return tried | {step: self._failed(step, error) for step in culprits}

    def _groups(self) -> list[list[Unit]]:
        """Return the units for each call. Restarts get one each, since no state shows them."""
        groups: dict[object, list[Unit]] = {}
        for step in self.changes:
            verbs = self._verbs[step]
            shared = (*verbs, step.wait) if {*verbs} <= {"enable", "start"} else step.name
            groups.setdefault(shared, []).append(step)
        return list(groups.values())

    def _call(self, group: list[Unit]) -> _Error:
        verbs, names = self._verbs[group[0]], [step.name for step in group]
        wait, timeout = group[0].wait, max(step.timeout for step in group)
        try:
            for verb in ["enable --now"] if verbs == ["enable", "start"] else verbs:
                if verb == "enable":
                    self._systemd.set_enablement(verb, *names)
                elif error := self._systemd.jobs(verb, names, wait=wait, timeout=timeout):
                    return error
        except (Failure, OSError) as error:
            return error
        return ""

    def _failed(self, step: Unit, error: _Error) -> Tried:
        def explain() -> Failure | OSError:
            if isinstance(error, str):
                return self._systemd.failure(step.name, f"failed to {self._verbs[step][-1]}", error)
            if isinstance(error, OSError):
                return error
            # A copy, since it gets this unit's exit code.
            return Failure(
                error.cause, hint=error.hint, transient=error.transient, output=error.output
            )

        return Tried("", explain)


def _verbs(step: Unit, state: UnitState, pending: bool) -> list[str]:
    verbs = step.verbs(state, state.remembered_enablement, pending=pending)
    # What systemd remembers of a running unit may be old, so `not_enabled` judges that one.
    return [] if verbs == ["enable"] and not state.stays_stopped else verbs


def not_enabled(host: Host, steps: Sequence[Unit]) -> list[Unit]:
    """Read the units' enablement from the disk, and return steps for those that still need it."""
    wanted = [step for step in steps if step.enable]
    try:
        found = Systemd(host).enablements(*(step.name for step in wanted))
    except (Failure, OSError):
        found = {}  # Each step then asks for itself.
    return [
        replace(step, start=False, triggered_by=())
        for step in wanted
        if step.enabling(found.get(step.name, ""))
    ]
