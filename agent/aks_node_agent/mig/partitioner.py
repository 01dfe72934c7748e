"""Looks at the node's GPUs, says what a layout would change, and puts it on them."""

from collections.abc import Collection
from dataclasses import dataclass

from aks_node_agent.config.failure import Failure, RebootRequired
from aks_node_agent.host.locks import locked
from aks_node_agent.host.machine import Host
from aks_node_agent.host.nvml.client import Nvml
from aks_node_agent.host.nvml.model import Gpu
from aks_node_agent.mig.change import Change
from aks_node_agent.mig.layout import BadLayout, Layout
from aks_node_agent.mig.planner import Plan, plan_gpu
from aks_node_agent.mig.services import Pause, follow_up_owed
from aks_node_agent.mig.session import Session
from aks_node_agent.mig.wording import name_gpus

LOCK_WAIT_SECONDS = 120


@dataclass(frozen=True)
class Survey:
    driver_version: str
    gpus: tuple[Gpu, ...]
    failures: dict[int, Failure]
    """For each GPU that did not answer, by its index."""

    @property
    def unreadable(self) -> tuple[Failure, ...]:
        return tuple(self.failures.values())


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    """What was done."""
    gpus: tuple[Gpu, ...]
    """All of the node's, as read back."""


@dataclass(frozen=True)
class _Request:
    layout: Layout
    only_empty: bool
    uuids: Collection[str] | None
    at_boot: bool = False

    def plan(self, found: Survey, follow_up_owed: bool = False) -> Plan:
        """At boot a GPU that is unreadable or busy fails by itself later, so the others go on."""
        if found.unreadable and not self.at_boot:
            raise found.unreadable[0]
        if self.layout.names and not found.gpus and not found.unreadable:
            raise BadLayout("the driver lists no GPU", hint="Check that this VM size has one.")
        gpus = (gpu for gpu in found.gpus if self._covers(gpu))
        planned = Plan(tuple(plan_gpu(gpu, self.layout) for gpu in gpus), follow_up_owed)
        if not self.at_boot:
            planned.refuse_if_in_use()
        return planned

    def _covers(self, gpu: Gpu) -> bool:
        chosen = self.uuids is None or gpu.uuid in self.uuids
        return chosen and not (self.only_empty and (gpu.instances or gpu.holders))


def survey(host: Host) -> Survey:
    with Nvml(host) as nvml:
        return _survey(Session(host, nvml))


def holds(gpu: Gpu, layout: Layout) -> bool:
    try:
        return not plan_gpu(gpu, layout).changes
    except BadLayout:
        return False


def plan(
    host: Host, layout: Layout, *, only_empty: bool = False, uuids: Collection[str] | None = None
) -> Plan:
    """What `apply` would do. It refuses the same things, and changes nothing."""
    return _Request(layout, only_empty, uuids).plan(survey(host), follow_up_owed(host))


def apply(
    host: Host,
    layout: Layout,
    *,
    at_boot: bool = False,
    only_empty: bool = False,
    uuids: Collection[str] | None = None,
) -> Outcome:
    """Put the layout on every GPU, or only on those with `uuids`, or on those that are empty.

    A failure is undone on every GPU; `at_boot`, only on the GPUs that failed.
    """
    pause = Pause(host)
    try:
        with locked(host, "mig", wait=LOCK_WAIT_SECONDS):
            pause.take_over()
            outcome = _apply(host, _Request(layout, only_empty, uuids, at_boot), pause)
    finally:
        # At boot these units are ordered after the one that we run in, so waiting would deadlock.
        pause.end(wait=not at_boot)
    changed = {each.gpu.index for each in outcome.plan.gpus if each.changes}
    if waiting := [
        g for g in outcome.gpus if g.index in changed and g.mig_enabled != g.mig_pending
    ]:
        raise RebootRequired(
            f"a reboot is needed to turn MIG {'on' if layout.names else 'off'}"
            f" for {name_gpus([gpu.index for gpu in waiting])}",
            tuple(gpu.uuid for gpu in waiting),
            hint="Reboot, then run the same command again.",
        )
    return outcome


def _survey(session: Session) -> Survey:
    version, count = session.identify()
    found = session.each(range(count), session.read)
    gpus = tuple(gpu for gpu in found.values() if isinstance(gpu, Gpu))
    return Survey(version, gpus, {i: f for i, f in found.items() if isinstance(f, Failure)})


def _apply(host: Host, request: _Request, pause: Pause) -> Outcome:
    with Nvml(host) as nvml:
        session = Session(host, nvml)
        planned = request.plan(found := _survey(session))
        if planned.changes and pause.begin():
            # Until it stopped, the device plugin could hand a slice to a pod.
            planned = request.plan(found := _survey(session))
        for line in planned.describe():
            host.progress(line)
        change = Change(session, request.layout, all_or_nothing=not request.at_boot)
        change.failures.update(found.failures)
        change.make(planned.gpus)
    if change.failures:
        raise change.undo(host, range(len(found.gpus) + len(found.failures)))
    return Outcome(planned, tuple(change.gpus.get(gpu.index, gpu) for gpu in found.gpus))
