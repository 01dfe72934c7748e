"""Steps built from plain functions, for work that needs no step class of its own."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

from aks_node_agent.engine.step import Change, Step
from aks_node_agent.host import records
from aks_node_agent.host.machine import Host


@dataclass(frozen=True)
class Probe(Step):
    """A read-only check that raises a Failure until it passes. `retry` sets how long to wait."""

    name: str
    probe: Callable[[Host], object]

    previewed: ClassVar[bool] = False

    @property
    def key(self) -> str:
        return f"check:{self.name}"

    def diff(self, host: Host) -> None:
        self.probe(host)


@dataclass(frozen=True)
class EarlyProbe(Probe):
    """A probe that needs only the first phase, so its first try runs alongside earlier steps."""

    done_by_prefetch: ClassVar[bool] = True

    def prefetch(self, host: Host) -> Callable[[], object]:
        return lambda: self.probe(host)


def _always(_host: Host) -> bool:
    return True


@dataclass(frozen=True)
class RunIfNeeded(Step):
    """A step that runs `action` if `done` is false or a key in `triggered_by` has changed."""

    name: str
    summary: str
    action: Callable[[Host], object]
    done: Callable[[Host], bool] = _always
    prepare: Callable[[Host], object] | None = None
    """Optional local work to prefetch for `action`, which must also succeed without it."""

    prefetch_is_local: ClassVar[bool] = True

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


@dataclass(frozen=True)
class RunOnce(Step):
    """A step that runs `action` until it has succeeded once with these `inputs`."""

    name: str
    summary: str
    action: Callable[[Host], object]
    inputs: tuple[str, ...] = field(repr=False)

    @property
    def key(self) -> str:
        return f"action:{self.name}"

    def diff(self, host: Host) -> Change | None:
        stamp = records.DONE / self.name
        digest = hashlib.sha256(repr(self.inputs).encode()).hexdigest()
        if stamp.read(host) == digest.encode():
            return None

        def run() -> None:
            self.action(host)
            host.files.flush()
            stamp.write(host, digest)

        return Change(self.summary, run)
