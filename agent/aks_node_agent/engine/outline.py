"""What a phase hands the engine: its steps in order, with remarks among them."""

from collections.abc import Iterable
from dataclasses import dataclass

from aks_node_agent.engine.step import Step


@dataclass(frozen=True)
class Skip:
    """The phase does not apply. Steps given with it still run, to clear things away."""

    reason: str


@dataclass(frozen=True)
class Summary:
    """What `status` says of the finished phase."""

    text: str


@dataclass(frozen=True)
class Warn:
    text: str


Item = Step | Skip | Summary | Warn


@dataclass(frozen=True)
class Outline:
    phase: str
    steps: tuple[Step, ...]
    warnings: tuple[str, ...]
    skipped: bool
    detail: str

    @classmethod
    def of(cls, phase: str, given: Iterable[Item]) -> "Outline":
        items = list(given)
        steps = [item for item in items if isinstance(item, Step)]
        reasons = [item.reason for item in items if isinstance(item, Skip)]
        return cls(
            phase,
            steps=tuple(each for step in steps for each in (*step.prerequisites, step)),
            warnings=tuple(item.text for item in items if isinstance(item, Warn)),
            skipped=bool(reasons),
            detail="; ".join(reasons or [item.text for item in items if isinstance(item, Summary)]),
        )
