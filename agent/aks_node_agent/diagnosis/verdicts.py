"""What a check concludes, and how a list of checks is run."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from aks_node_agent.config.failure import Failure
from aks_node_agent.engine.outline import Item
from aks_node_agent.host.machine import Host
from aks_node_agent.steps.action import Check

T = TypeVar("T")


class Doubt(Failure):
    """Raised by a check whose subject works, but needs a look."""


class NotChecked(Exception):
    """Raised, with the reason, by a check that does not apply."""


@dataclass(frozen=True)
class Result:
    name: str
    verdict: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    fix: str = ""


@dataclass(frozen=True)
class Examination(Generic[T]):
    """`look` returns what it found in order, or raises. `fix` serves a failure with no hint."""

    look: Callable[[T], str]
    fix: str


def examine(
    subject: T, checks: Mapping[str, Examination[T]], scrub: Callable[[str], str]
) -> Iterator[Result]:
    for name, check in checks.items():
        try:
            yield Result(name, "ok", scrub(check.look(subject)))
        except NotChecked as reason:
            yield Result(name, "skipped", str(reason))
        except PermissionError:
            raise
        except OSError as error:
            yield Result(name, "failed", scrub(str(error)), check.fix)
        except Failure as failure:
            cause, fix = scrub(failure.cause), scrub(failure.hint or check.fix)
            yield Result(name, "warning" if isinstance(failure, Doubt) else "failed", cause, fix)


def run_probes(host: Host, items: Iterable[Item], *names: str) -> bool:
    """One try of those of a phase's own checks that have these names. False if it has none."""
    checks = [item for item in items if isinstance(item, Check) and item.name in names]
    for check in checks:
        check.probe(host)
    return bool(checks)
