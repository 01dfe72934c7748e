"""The types that a phase gives the engine: steps, their changes and claims, and the plan."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar

from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.engine.retry import ONCE, Retry
from aks_node_agent.host.machine import Host


@dataclass(frozen=True)
class Change:
    summary: str
    """A short imperative phrase with no secret in it: "restart containerd.service"."""
    apply: Callable[[], object]
    detail: Callable[[], str] = str
    """Returns more text for a preview to show, such as a unified diff."""
    disruption: str = ""
    """What running workloads would lose. On a live node such a change needs --force."""
    explain: Callable[[], Failure | None] = lambda: None
    """Returns the failure to raise if the read-back shows that the change had no effect."""
    instant: bool = False
    """If True, the change is logged but is too brief to show as the node's activity."""
    blocker: Failure | None = None
    """Why the change cannot be made now. A preview shows the change all the same."""
    needs_cordon: bool = False
    """True if the change removes a device that the scheduler could give to a pod meanwhile."""


@dataclass(frozen=True)
class Claim:
    """The saved record of a step, enough to audit or undo it when its payload is gone."""

    kind: str
    target: str
    fingerprint: str = ""


class OnFailure(Enum):
    FAIL = auto()
    WARN = auto()
    DEGRADE = auto()
    """Warn and continue, and report the node as `degraded`."""


@dataclass(frozen=True, kw_only=True)
class Step(ABC):
    code: ExitCode = ExitCode.FILE_WRITE
    """The exit code for a failure that has none of its own."""
    retry: Retry = ONCE
    first_retry: Retry | None = None
    """Replaces `retry` at first provisioning, where a failure costs the VM and has no roll-back.

    It is not used if a failure only warns: the node would wait for something it can do without.
    """
    triggered_by: tuple[str, ...] = ()
    """Glob patterns of step keys. A change to a matching step makes a `refresh` pending."""
    on_failure: OnFailure = OnFailure.FAIL
    permanent: bool = False
    """If True, the step is not undone when a later payload no longer asks for it."""
    needed_by: str = ""
    """The later phase, or the key of the later step, that first needs this step's result.

    A unit is deferred until then, to share its calls with others. Any other step is deferred only
    at first provisioning, and only if its prefetch is still at work.
    """

    previewed: ClassVar[bool] = True
    """False for steps that a preview skips, such as those that only wait or probe."""
    done_by_prefetch: ClassVar[bool] = False
    """If True, the step is skipped when its `prefetch` has succeeded."""
    prefetch_is_local: ClassVar[bool] = False
    """If True, `prefetch` needs no network, so it does not wait for the proxy and trust store."""
    needs_all: ClassVar[bool] = False
    """If True, every deferred step is done before this one."""

    @property
    @abstractmethod
    def key(self) -> str:
        """The step's name as `kind:target`, such as `file:/etc/motd`. One step owns each key."""

    @abstractmethod
    def diff(self, host: Host) -> Change | None:
        """Return the change that is needed, or None. Read-only: previews and read-backs use it."""

    def refresh(self, host: Host) -> Change | None:
        """Return the change to make instead of `diff`'s when a key in `triggered_by` changed."""
        return self.diff(host)

    def needs_refresh(self, host: Host, changed: Sequence[str]) -> bool:
        """Return False if the changes to these `triggered_by` keys need no `refresh`."""
        return True

    @property
    def prerequisites(self) -> tuple["Step", ...]:
        """Steps that come right before this one wherever it is used."""
        return ()

    @property
    def claim(self) -> Claim | None:
        return None

    def creates_file(self, host: Host) -> bool:
        """Return True if the step is about to make a file where there is none."""
        return False

    def prefetch(self, host: Host) -> Callable[[], object] | None:
        """Return work that only fills a cache and so may run alongside earlier steps, or None."""
        return None


@dataclass(frozen=True)
class Skip:
    """A plan item that marks the phase as skipped. Its steps still run, to clean up."""

    reason: str


@dataclass(frozen=True)
class Summary:
    """A plan item with the text that `status` shows for the finished phase."""

    text: str


@dataclass(frozen=True)
class Warn:
    text: str


PlanItem = Step | Skip | Summary | Warn


@dataclass(frozen=True)
class PhasePlan:
    phase: str
    steps: tuple[Step, ...]
    warnings: tuple[str, ...]
    skipped: bool
    detail: str

    @classmethod
    def of(cls, phase: str, given: Iterable[PlanItem]) -> "PhasePlan":
        items = list(given)
        reasons = [item.reason for item in items if isinstance(item, Skip)]
        return cls(
            phase,
            steps=tuple(item for item in items if isinstance(item, Step)),
            warnings=tuple(item.text for item in items if isinstance(item, Warn)),
            skipped=bool(reasons),
            detail="; ".join(reasons or [item.text for item in items if isinstance(item, Summary)]),
        )
