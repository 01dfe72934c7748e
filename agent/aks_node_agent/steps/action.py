"""Steps made from functions, for what is not worth a kind of its own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from aks_node_agent.engine.step import Change, Step
from aks_node_agent.host.machine import Host


@dataclass(frozen=True)
class Check(Step):
    """A read-only probe that raises a Failure until all is well; `retry` is how long to wait."""

    name: str
    probe: Callable[[Host], object]

    previewed: ClassVar[bool] = False

    @property
    def key(self) -> str:
        return f"check:{self.name}"

    def diff(self, host: Host) -> None:
        self.probe(host)


@dataclass(frozen=True)
class EarlyCheck(Check):
    """Needs only the first phase, so its first try runs beside the steps that come before it."""

    done_by_prefetch: ClassVar[bool] = True

    def prefetch(self, host: Host) -> Callable[[], object]:
        return lambda: self.probe(host)


def _always(_host: Host) -> bool:
    return True


@dataclass(frozen=True)
class Action(Step):
    """Runs `action` when `done` is false, and after a change to anything that it follows."""

    name: str
    summary: str
    action: Callable[[Host], object]
    done: Callable[[Host], bool] = _always
    prepare: Callable[[Host], object] | None = None
    """A head start for `action`, which must manage without it."""

    @property
    def key(self) -> str:
        return f"action:{self.name}"

    def diff(self, host: Host) -> Change | None:
        return None if self.done(host) else self.refresh(host)

    def prefetch(self, host: Host) -> Callable[[], object] | None:
        prepare = self.prepare
        return (lambda: prepare(host)) if prepare else None

    def refresh(self, host: Host) -> Change:
        return Change(self.summary, lambda: self.action(host))
