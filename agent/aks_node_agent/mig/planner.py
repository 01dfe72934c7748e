"""Plans the smallest change that gives GPUs a layout. Nothing here touches the machine."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from aks_node_agent.mig.catalogue import Card, card_by_pci_id, check_layout
from aks_node_agent.mig.layout import BadLayout, Layout
from aks_node_agent.mig.model import (
    Gpu,
    GpuInUse,
    Holder,
    Instance,
    Placement,
    Profile,
    describe_holders,
    holders_of,
    lines_by_gpu,
    profile_names,
)
from aks_node_agent.mig.per_gpu import NodeLayout, refuse_absent_gpus
from aks_node_agent.mig.solver import arrangements, resolve

IN_USE_HINT = "Stop the pods and processes that `mig show` lists, or keep their slices."
WHOLE_GPU = "nvidia.com/gpu"
MIG_PREFIX = "nvidia.com/mig-"

Place = tuple[str, int]
"""An instance's profile name and first slot."""


@dataclass(frozen=True)
class GpuPlan:
    gpu: Gpu
    mig_enabled: bool
    target: tuple[Placement, ...]
    """The wanted placements in layout order."""
    deferred: bool = False
    """True if `target` is empty only because the profiles are unknown until MIG is on."""

    @property
    def kept(self) -> list[Instance]:
        return [i for i in self.gpu.instances if i.placement in self.target and i.is_whole]

    @property
    def repaired(self) -> list[Instance]:
        """Return the instances that stay but need one compute instance that fills them."""
        return [i for i in self.gpu.instances if i.placement in self.target and not i.is_whole]

    @property
    def removed(self) -> list[Instance]:
        return [each for each in self.gpu.instances if each.placement not in self.target]

    @property
    def added(self) -> list[Placement]:
        present = [instance.placement for instance in self.gpu.instances]
        return [placement for placement in self.target if placement not in present]

    @property
    def changes_mode(self) -> bool:
        """Return True if the MIG mode must be set, even if only to cancel a pending change."""
        return {self.gpu.mig_enabled, self.gpu.mig_pending} != {self.mig_enabled}

    @property
    def reboot_likely(self) -> bool:
        return self.gpu.needs_reset and self.gpu.mig_enabled != self.mig_enabled

    @property
    def changes(self) -> bool:
        return self.changes_mode or bool(self.removed or self.repaired or self.added)

    @property
    def removes_devices(self) -> bool:
        return self.gpu.mig_enabled != self.mig_enabled or bool(self.removed or self.repaired)

    @property
    def conflicts(self) -> list[Holder]:
        """Return the holders whose instance or GPU the change would take away."""
        whole = self.gpu.mig_enabled != self.mig_enabled
        return holders_of(self.gpu, (*self.removed, *self.repaired), whole=whole)

    def actions(self) -> list[str]:
        """Return a description of each planned action, in the order of execution."""
        reboot = " (needs a reboot)" * self.reboot_likely
        turn = [f"turn MIG {'on' if self.mig_enabled else 'off'}{reboot}"] * self.changes_mode
        groups = ("remove", self.removed), ("repair", self.repaired), ("add", self.added)
        reshape = [f"{verb} {profile_names(group)}" for verb, group in groups if group]
        if self.deferred:
            reshape.append("add the layout once the driver lists its profiles")
        return [*turn, *reshape] if self.mig_enabled else [*reshape, *turn]

    def as_json(self) -> dict[str, object]:
        groups = {"kept": self.kept, "mended": self.repaired, "removed": self.removed}
        return {
            **self.gpu.as_json(),
            "changes_mode": self.changes_mode,
            **{name: [each.as_json() for each in group] for name, group in groups.items()},
            "added": [placement.as_json() for placement in self.added],
        }


@dataclass(frozen=True)
class MigPlan:
    gpus: tuple[GpuPlan, ...]
    follow_up_pending: bool = False
    """True if a partitioner was killed before it refreshed CDI and restarted what it stopped."""
    unnamed: tuple[Gpu, ...] = ()
    """The GPUs that the layout does not name, which are left as they are."""

    @property
    def changes(self) -> bool:
        return any(each.changes for each in self.gpus)

    @property
    def is_satisfied(self) -> bool:
        return not self.changes and not self.follow_up_pending

    @property
    def reboot_likely(self) -> bool:
        return any(each.reboot_likely for each in self.gpus)

    @property
    def blocker(self) -> GpuInUse | None:
        """Return the refusal that names the holders in the change's way, if there are any."""
        if not (conflicts := [conflict for each in self.gpus for conflict in each.conflicts]):
            return None
        return GpuInUse(describe_holders(conflicts), conflicts, hint=IN_USE_HINT)

    def refuse_if_in_use(self) -> None:
        if blocker := self.blocker:
            raise blocker

    def as_json(self) -> dict[str, object]:
        return {
            "changes": self.changes,
            "reboot_likely": self.reboot_likely,
            "gpus": [each.as_json() for each in self.gpus],
            "unnamed_gpus": [gpu.as_json() for gpu in self.unnamed],
        }

    def describe(self) -> list[str]:
        changing = [each for each in self.gpus if each.changes]
        lines = lines_by_gpu({each.gpu.index: "; ".join(each.actions()) for each in changing})
        if self.follow_up_pending and not lines:
            return ["refresh CDI and restart the GPU services after an interrupted change"]
        return lines

    def resources_before(self, mixed: bool, *, suffixes: bool = True) -> dict[str, int]:
        """Return what the device plugin advertises now, under the strategy `mixed` or `single`.

        Without `suffixes`, a `1g.10gb+me` counts as a `1g.10gb`, as in plugins before v0.20.
        """
        gpus = [*(each.gpu for each in self.gpus), *self.unnamed]
        unlisted = Counter({WHOLE_GPU: sum(len(gpu.unlisted_devices) for gpu in gpus)})
        return dict(Counter(_resources(map(_held, gpus), mixed, suffixes)) + unlisted)

    def resources_after(self, mixed: bool, *, suffixes: bool = True) -> dict[str, int]:
        planned = ((each.mig_enabled, each.target) for each in self.gpus)
        return _resources((*planned, *map(_held, self.unnamed)), mixed, suffixes)


def refuse_if_virtual(gpu: Gpu) -> None:
    if gpu.virtual:
        raise BadLayout(
            f"GPU {gpu.index} ({gpu.name}) is a vGPU, whose MIG only the host can change",
            hint="Choose the size with the share of the card that you need, and give no layout.",
        )


def offered_profiles(gpu: Gpu) -> tuple[Profile, ...]:
    """Return the driver's profiles, or the catalogue's if it lists none while MIG is off."""
    if _hides_profiles(gpu) and (card := card_by_pci_id(gpu.pci_id)):
        return card.profiles
    return gpu.profiles


def plan_gpu(gpu: Gpu, layout: Layout, remembered: Collection[Place] = ()) -> GpuPlan:
    """Plan the smallest change to one GPU. Raise BadLayout if the layout can never fit it.

    Among equally small changes, the one with the most instances in `remembered` places wins.
    """
    if not layout.uses_mig:
        return GpuPlan(gpu, False, ())
    refuse_if_virtual(gpu)
    if not (offered := offered_profiles(gpu)) and _hides_profiles(gpu):
        return GpuPlan(gpu, True, (), deferred=bool(layout.names))
    wanted = resolve(layout, offered, f"GPU {gpu.index} ({gpu.name})")
    best = max(arrangements(wanted), key=lambda each: _score(each, gpu, offered, remembered))
    return GpuPlan(gpu, True, best)


def plan_for_card(card: Card, layout: NodeLayout, count: int = 1) -> MigPlan:
    """Plan a layout for a new VM, from the catalogue alone."""
    refuse_absent_gpus(layout, count)
    plans, unnamed = [], []
    for gpu in map(card.as_delivered, range(count)):
        if its_layout := layout.for_gpu(gpu.index):
            check_layout(its_layout, card)
            plans.append(plan_gpu(gpu, its_layout))
        else:
            unnamed.append(gpu)
    return MigPlan(tuple(plans), unnamed=tuple(unnamed))


def _hides_profiles(gpu: Gpu) -> bool:
    return gpu.mig_capable and not gpu.mig_enabled and not gpu.profiles


def _held(gpu: Gpu) -> tuple[bool, Sequence[Placement]]:
    return gpu.mig_enabled, [instance for instance in gpu.instances if instance.computes]


def _score(
    target: Sequence[Placement], gpu: Gpu, offered: Sequence[Profile], remembered: Collection[Place]
) -> tuple[int, ...]:
    staying = [instance for instance in gpu.instances if instance.placement in target]
    whole = [instance for instance in staying if instance.is_whole]
    taken = sum(placement.slots for placement in target)
    # Leaving the most room lets a later, larger layout keep what this one creates.
    room = sum(not Placement(p, start).slots & taken for p in offered for start in p.starts)
    busy = sum(bool(instance.holders) for instance in whole)
    as_before = sum((each.profile.name, each.start) in remembered for each in target)
    return busy, len(whole), len(staying), as_before, room


def _resources(
    gpus: Iterable[tuple[bool, Sequence[Placement]]], mixed: bool, suffixes: bool
) -> dict[str, int]:
    names = []
    for mig_enabled, placements in gpus:
        if not mig_enabled:
            names.append(WHOLE_GPU)
        for placement in placements:
            name = placement.profile.name
            name = name.replace("+", ".") if suffixes else re.sub("[+-].*", "", name)
            names.append(MIG_PREFIX + name if mixed else WHOLE_GPU)
    return dict(sorted(Counter(names).items()))
