"""Host, through which all other code reaches the machine, and the agent's own command line."""

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aks_node_agent.config.failure import Failure
from aks_node_agent.config.settings import Settings
from aks_node_agent.host.cancellation import NEVER, Cancellation
from aks_node_agent.host.clock import Clock
from aks_node_agent.host.commands import Command, CommandFailed, CommandResult, Runner, run_process
from aks_node_agent.host.files import Files
from aks_node_agent.host.udev import PciDevice, scan_pci

if TYPE_CHECKING:
    from aks_node_agent.gpu.nvml.client import NvmlPool

PACKAGED_COMMAND = ("/usr/bin/aks-node-agent",)
_SLEEP_SLICE_SECONDS = 0.05


def agent_command() -> tuple[str, ...]:
    """Return the command with which a unit starts this installation: a package or a virtualenv."""
    if Path(__file__).is_relative_to("/usr/lib/aks-node-agent"):
        return PACKAGED_COMMAND
    return sys.executable, "-I", "-m", "aks_node_agent"


def _ignore(_text: str) -> None:
    pass


@dataclass(frozen=True)
class Host:
    root: Path = Path("/")
    settings: Settings = field(default_factory=Settings)
    runner: Runner = run_process
    clock: Clock = field(default_factory=Clock)
    pci_devices: Callable[[], tuple[PciDevice, ...]] = scan_pci
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Variables added to every child's environment. The proxy ones apply to our requests too."""
    deadline: float = math.inf
    cancellation: Cancellation = NEVER
    """Once this is cancelled, every command, request and sleep raises Cancelled."""
    progress: Callable[[str], None] = _ignore
    """The callback that reports what a long operation is doing."""
    warn: Callable[[str], None] = _ignore
    """The callback that warns the operator of a problem that does not stop the work."""
    nvml_pool: "NvmlPool | None" = None
    """The pool that lets a whole run share one NVML child process."""
    watched_node: dict[str, Any] | None = field(default=None, repr=False)
    """The Node as the daemon's watch has it, which saves a health check its requests."""

    @property
    def files(self) -> Files:
        return Files(self.root)

    @property
    def quiet(self) -> "Host":
        """Return a copy of this host that reports no progress."""
        return replace(self, progress=_ignore)

    @property
    def time_left(self) -> float:
        return self.deadline - self.clock.now()

    def within(self, seconds: float) -> "Host":
        """Return a copy of this host whose deadline is at most `seconds` from now."""
        return replace(self, deadline=min(self.deadline, self.clock.now() + seconds))

    def limit(self, seconds: float) -> float:
        """Return `seconds`, capped by the time left. Raise if the deadline has passed."""
        self.cancellation.check()
        if (left := self.time_left) <= 0:
            raise Failure("the time for provisioning ran out", transient=True)
        return min(seconds, left)

    def sleep(self, seconds: float) -> None:
        seconds = max(0, min(seconds, self.time_left))
        # Clock.sleep cannot be interrupted, so a cancellable sleep is split into short ones.
        slices = 1 if self.cancellation is NEVER else int(seconds / _SLEEP_SLICE_SECONDS) + 1
        for _ in range(slices):
            self.clock.sleep(seconds / slices)
            self.cancellation.check()

    def run(
        self,
        *argv: str,
        timeout: float = 60,
        check: bool = True,
        stdin: str = "",
        environment: Mapping[str, str] | None = None,
    ) -> CommandResult:
        """Run a program. Arguments show in logs and in `ps`, so secrets go through `stdin`."""
        variables = {**self.environment, **(environment or {})}
        command = Command(argv, self.limit(timeout), variables, stdin, self.cancellation)
        result = self.runner(command)
        if check and not result.ok:
            raise CommandFailed(argv, result)
        return result
