"""Each event as one line of a log."""

from dataclasses import dataclass, field
from typing import Literal

from aks_node_agent.engine import events

Level = Literal["debug", "info", "warning", "error"]
_STATE_LEVELS: dict[str, Level] = {"failed": "error", "degraded": "warning"}


@dataclass(frozen=True)
class Line:
    text: str
    level: Level = "info"
    fields: dict[str, object] = field(default_factory=dict)


def line_for(event: events.Event, phase: str) -> Line | None:
    prefix = f"{phase}: " if phase else ""
    match event:
        case events.RunStarted(source):
            return Line(f"provisioning from {source}", fields={"source": source})
        case events.PhaseStarted():
            return Line(f"{prefix}started", "debug")
        case events.Progress(text):
            return Line(prefix + text)
        case events.Warned(text):
            return Line(prefix + text, "warning")
        case events.PhaseFinished(_, state, detail, seconds):
            return Line(
                f"{prefix}{state} in {seconds:.1f} s: {detail}",
                "error" if state == "failed" else "info",
                {"phase_state": state, "seconds": f"{seconds:.3f}"},
            )
        case events.StateReached(state, exit_code, error, hint):
            text = f"{state} (exit code {exit_code})" if exit_code else state
            text += (f": {error}" if error else "") + (f" ({hint})" if hint else "")
            level = _STATE_LEVELS.get(state, "info")
            return Line(text, level, {"state": state, "exit_code": exit_code})
    return None
