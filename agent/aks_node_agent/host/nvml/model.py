"""What NVML says about GPUs, as plain values."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

from aks_node_agent.config.failure import ExitCode, Failure

Fabric = Literal["unsupported", "not-started", "in-progress", "ready", "failed"]


class Status(IntEnum):
    """NVML's return codes. The negative ones are ours, for a call that never returned."""

    HUNG = -2
    CRASHED = -1
    SUCCESS = 0
    INVALID_ARGUMENT = 2
    NOT_SUPPORTED = 3
    NO_PERMISSION = 4
    DRIVER_NOT_LOADED = 9
    TIMEOUT = 10
    LIBRARY_NOT_FOUND = 12
    FUNCTION_NOT_FOUND = 13
    CORRUPTED_INFOROM = 14
    GPU_LOST = 15
    VERSION_MISMATCH = 18
    IN_USE = 19
    ARGUMENT_VERSION_MISMATCH = 25
    NOT_READY = 27
    UNKNOWN = 999


_TRANSIENT = (
    *(Status.HUNG, Status.CRASHED, Status.TIMEOUT, Status.NOT_READY),
    *(Status.DRIVER_NOT_LOADED, Status.LIBRARY_NOT_FOUND),
)
_HINTS: dict[int, str] = {
    Status.NO_PERMISSION: "Run this as root.",
    Status.LIBRARY_NOT_FOUND: "Install the NVIDIA driver.",
    Status.DRIVER_NOT_LOADED: "Load the NVIDIA driver; `dmesg` says why it did not load.",
    Status.VERSION_MISMATCH: "Reload the driver or reboot: its library and module differ.",
    Status.GPU_LOST: "This is a hardware fault. Redeploy the VM.",
    Status.CORRUPTED_INFOROM: "This is a hardware fault. Redeploy the VM.",
}


class NvmlError(Failure):
    def __init__(self, cause: str, status: int, code: ExitCode = ExitCode.GPU_DRIVER_START) -> None:
        hint = _HINTS.get(status, "Look for NVRM and Xid lines in `dmesg`.")
        super().__init__(cause, code, hint=hint, transient=status in _TRANSIENT)
        self.status = status


@dataclass(frozen=True)
class Profile:
    """One kind of GPU instance. Sizes and starts count memory slots, not compute slices."""

    name: str
    index: int
    """Names the kind on every card: 0 is the 1g. Only the call that describes it takes this."""
    id: int
    """What every other call takes. It differs between cards, and 0 is the whole GPU."""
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
        """One bit for each memory slot that it takes."""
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
    """It has one compute instance, which fills it."""
    pids: tuple[int, ...] = ()
    holders: tuple[str, ...] = ()
    """The processes and pods that make it busy, in words."""

    @property
    def placement(self) -> Placement:
        return Placement(self.profile, self.start)

    @property
    def uuid(self) -> str | None:
        return self.computes[0].uuid if self.computes else None

    @property
    def flaw(self) -> str:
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
    """Spelled as sysfs does."""
    pci_id: int = 0
    mig_capable: bool = False
    mig_enabled: bool = False
    mig_pending: bool = False
    """The mode that it will have after a reset."""
    needs_reset: bool = False
    """To change its mode. In a VM only a reboot resets a GPU."""
    fabric: Fabric = "unsupported"
    profiles: tuple[Profile, ...] = ()
    """Some drivers list none while MIG is off."""
    instances: tuple[Instance, ...] = ()
    pids: tuple[int, ...] = ()
    """Processes on the GPU itself rather than on an instance."""
    holders: tuple[str, ...] = ()

    @property
    def mig_mode(self) -> str:
        if not self.mig_capable:
            return "unsupported"
        return "enabled" if self.mig_enabled else "disabled"

    def as_json(self) -> dict[str, object]:
        return {
            "index": self.index,
            "name": self.name,
            "uuid": self.uuid,
            "mig_mode": self.mig_mode,
            "instances": [instance.as_json() for instance in self.instances],
        }
