"""Dataclasses for GPUs, MIG profiles, instances and holders, and their wording in messages."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

from aks_node_agent.config.failure import ExitCode, Failure

Fabric = Literal["unsupported", "not-started", "in-progress", "ready", "failed", "unreadable"]


@dataclass(frozen=True)
class Profile:
    """One kind of GPU instance. Sizes and starts count memory slots, not compute slices."""

    name: str
    index: int
    """NVML's profile index, the same on all cards (0 is 1g). Only the profile info call uses it."""
    id: int
    """The ID that all other NVML calls take. It differs between cards, and 0 is the whole GPU."""
    slices: int
    size: int
    starts: tuple[int, ...]
    limit: int


@dataclass(frozen=True)
class Placement:
    profile: Profile
    start: int

    @property
    def size(self) -> int:
        return self.profile.size

    @property
    def slots(self) -> int:
        """Return a bit mask of the memory slots that the placement occupies."""
        return ((1 << self.size) - 1) << self.start

    def as_json(self) -> dict[str, object]:
        return {"profile": self.profile.name, "start": self.start, "size": self.size}

    def __str__(self) -> str:
        return f"{self.profile.name} at slot {self.start}"


@dataclass(frozen=True)
class ComputeInstance:
    id: int
    profile_id: int
    uuid: str


@dataclass(frozen=True)
class Instance(Placement):
    """A GPU instance. Only its compute instances are devices that a workload can use."""

    id: int
    computes: tuple[ComputeInstance, ...]
    is_whole: bool
    """True if the instance has exactly one compute instance, which fills it."""
    pids: tuple[int, ...] = ()
    holders: tuple[str, ...] = ()
    """Descriptions of the processes and pods that use the instance."""
    pods: Mapping[str, str] = field(default_factory=dict, compare=False)
    """The pod's UID for each holder that is a pod or runs in one."""

    @property
    def placement(self) -> Placement:
        return Placement(self.profile, self.start)

    @property
    def uuid(self) -> str | None:
        return self.computes[0].uuid if self.computes else None

    @property
    def defect(self) -> str:
        if self.is_whole:
            return ""
        return "partial compute instances" if self.computes else "no compute instance"

    def as_json(self) -> dict[str, object]:
        return {**super().as_json(), "uuid": self.uuid}


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    uuid: str = ""
    serial: str = ""
    pci_address: str = ""
    """The PCI address in sysfs format."""
    pci_id: int = 0
    pci_subsystem: int = 0
    """The board's subsystem ID in the high half, and its vendor in the low half."""
    mig_capable: bool = False
    mig_enabled: bool = False
    mig_pending: bool = False
    """The MIG mode that the GPU will have after a reset."""
    needs_reset: bool = False
    """True if changing the MIG mode needs a GPU reset. In a VM only a reboot resets a GPU."""
    fabric: Fabric = "unsupported"
    remapping_failed: bool = False
    """True if a bad memory row had no spare, which makes the card one to replace."""
    profiles: tuple[Profile, ...] = ()
    """The supported profiles. Some drivers list none while MIG is off."""
    instances: tuple[Instance, ...] = ()
    pids: tuple[int, ...] = ()
    """Processes on the GPU itself rather than on an instance."""
    holders: tuple[str, ...] = ()
    pods: Mapping[str, str] = field(default_factory=dict, compare=False)
    minor: int | None = None
    """The number in the name of its device file, which need not be the index."""
    virtual: bool = False
    """True for a vGPU with MIG, whose mode and instances belong to the host."""
    unlisted_devices: tuple[str, ...] = ()
    """The UUIDs of a vGPU's MIG devices whose instances the guest may not list."""
    mig_error: str = ""
    """Why a partial read lacks the MIG mode, the profiles or the instances."""

    @property
    def device_uuids(self) -> tuple[str, ...]:
        """Return the UUIDs of what a workload can use: the GPU itself, or its MIG devices."""
        if not self.mig_enabled:
            return (self.uuid,)
        listed = (each.uuid for instance in self.instances for each in instance.computes)
        return *listed, *self.unlisted_devices

    @property
    def mig_mode(self) -> str:
        if not self.mig_capable:
            return "unknown" if self.mig_error else "unsupported"
        return "enabled" if self.mig_enabled else "disabled"

    def as_json(self) -> dict[str, object]:
        return {
            "index": self.index,
            "name": self.name,
            "uuid": self.uuid,
            "mig_mode": self.mig_mode,
            "instances": [instance.as_json() for instance in self.instances],
        }


@dataclass(frozen=True)
class Holder:
    """A process or pod, and the instance that it uses: None for the whole GPU."""

    gpu: int
    instance: Instance | None
    name: str
    pod: str = ""
    """The UID of the pod that it is or runs in."""

    def as_json(self) -> dict[str, object]:
        instance = self.instance.as_json() if self.instance else None
        return {"gpu": self.gpu, "instance": instance, "holder": self.name}


class GpuInUse(Failure):
    """Raised when a change would disrupt `holders`. The cause may name only some of them."""

    def __init__(
        self, cause: str, holders: Iterable[Holder], *, hint: str, transient: bool = False
    ) -> None:
        super().__init__(cause, ExitCode.MIG_IN_USE, hint=hint, transient=transient)
        self.holders = tuple(holders)

    def as_json(self) -> dict[str, object]:
        return {**super().as_json(), "holders": [holder.as_json() for holder in self.holders]}


def holders_of(gpu: Gpu, instances: Iterable[Instance], *, whole: bool = False) -> list[Holder]:
    """Return the holders of these instances, and with `whole` those of the GPU itself."""
    devices: list[tuple[Instance | None, Instance | Gpu]]
    devices = [*((each, each) for each in instances), *[(None, gpu)] * whole]
    return [
        Holder(gpu.index, instance, name, device.pods.get(name, ""))
        for instance, device in devices
        for name in device.holders
    ]


def all_holders(gpus: Iterable[Gpu]) -> list[Holder]:
    return [holder for gpu in gpus for holder in holders_of(gpu, gpu.instances, whole=True)]


def name_gpus(indices: Sequence[int]) -> str:
    """Return a label such as `GPU 2` or `GPUs 0-3,6`."""
    return f"GPU{'s' * (len(indices) > 1)} {index_ranges(indices)}"


def index_ranges(indices: Iterable[int]) -> str:
    runs = [
        [index for _, index in run]
        for _, run in groupby(enumerate(sorted(indices)), key=lambda pair: pair[1] - pair[0])
    ]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def group_by_text(texts: Mapping[int, str]) -> dict[str, str]:
    """Return each distinct text, keyed by the label of the GPUs that share it."""
    indices: dict[str, list[int]] = {}
    for index, text in sorted(texts.items()):
        indices.setdefault(text, []).append(index)
    return {name_gpus(group): text for text, group in indices.items()}


def lines_by_gpu(texts: Mapping[int, str]) -> list[str]:
    return [f"{gpus}: {text}" for gpus, text in group_by_text(texts).items()]


def profile_names(placements: Iterable[Placement]) -> str:
    return ", ".join(placement.profile.name for placement in placements)


def describe_mode(gpu: Gpu) -> str:
    if not gpu.mig_capable:
        return "no MIG"
    if gpu.virtual:
        return f"a vGPU with MIG {'on' if gpu.mig_enabled else 'off'}, as the host has set it"
    now, pending = ("on" if mode else "off" for mode in (gpu.mig_enabled, gpu.mig_pending))
    return f"MIG {now}" if now == pending else f"MIG {now} ({pending} after a reboot)"


def describe_contents(gpu: Gpu) -> str:
    if not gpu.mig_enabled or gpu.unlisted_devices:
        return describe_mode(gpu)
    names = (
        f"{i.profile.name} ({i.defect})" if i.defect else i.profile.name for i in gpu.instances
    )
    return ", ".join(names) or f"{describe_mode(gpu)} with no instances"


def describe_holders(holders: Sequence[Holder]) -> str:
    """Return one line that says who uses the first three devices."""
    names = defaultdict(list)
    for each in holders:
        instance = f"{each.instance} on " if each.instance else ""
        names[f"{instance}GPU {each.gpu}"].append(each.name)
    uses = [f"{device} is in use by {' and '.join(users)}" for device, users in names.items()]
    return "; ".join(uses[:3] + [f"and {len(uses) - 3} more"] * (len(uses) > 3))
