"""What the engine needs to know of a piece of wanted state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar

from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.engine.retry import ONCE, Retry
from aks_node_agent.host.machine import Host


@dataclass(frozen=True)
class Change:
    summary: str
    """An order in a few words, with no secret in it: "restart containerd.service"."""
    apply: Callable[[], object]
    detail: Callable[[], str] = str
    """More for a preview to show, such as a unified diff."""
    disruption: str = ""
    """What running workloads would lose. On a live node such a change needs --force."""
    explain: Callable[[], Failure | None] = lambda: None
    """Asked when the read-back shows that the change had no effect."""
    instant: bool = False
    """It is logged, but over too soon to be worth showing as the node's activity."""


@dataclass(frozen=True)
class Claim:
    """What is saved of a step, enough to audit or undo it when its payload is gone."""

    kind: str
    target: str
    fingerprint: str = ""


class OnFailure(Enum):
    FAIL = auto()
    WARN = auto()
    DEGRADE = auto()
    """Warn and go on, and call the node `degraded`."""


@dataclass(frozen=True, kw_only=True)
class Step(ABC):
    code: ExitCode = ExitCode.FILE_WRITE
    """The exit code for a failure that has none of its own."""
    retry: Retry = ONCE
    follows: tuple[str, ...] = ()
    """Glob patterns of step keys. After a change to any of them, `refresh` is owed."""
    on_failure: OnFailure = OnFailure.FAIL
    permanent: bool = False
    """Leave it in place when a later payload no longer asks for it."""

    previewed: ClassVar[bool] = True
    """False for steps that only wait or probe: a preview has nothing to learn from them."""
    done_by_prefetch: ClassVar[bool] = False
    """A `prefetch` that succeeds leaves the step nothing to do in its turn."""

    @property
    @abstractmethod
    def key(self) -> str:
        """`kind:target`, such as `file:/etc/motd`. One step owns each key."""

    @abstractmethod
    def diff(self, host: Host) -> Change | None:
        """What the machine lacks. Read-only: it serves preview and read-back alike."""

    def refresh(self, host: Host) -> Change | None:
        """Takes the place of `diff` when something that this step follows has changed."""
        return self.diff(host)

    def heeds(self, host: Host, changed: Sequence[str]) -> bool:
        """False if these keys, which it follows, have changed with no need for `refresh`."""
        return True

    @property
    def prerequisites(self) -> tuple["Step", ...]:
        """Steps that come right before this one wherever it is used."""
        return ()

    @property
    def claim(self) -> Claim | None:
        return None

    def prefetch(self, host: Host) -> Callable[[], object] | None:
        """Work that may run beside earlier steps, because it only fills a cache."""
        return None
