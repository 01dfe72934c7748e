"""How each event changes the status."""

from aks_node_agent.engine import events
from aks_node_agent.report.status import PhaseStatus, Status


def fold(status: Status, event: events.Event, now: float) -> Status:
    phase = status.running_phase
    match event:
        case events.RunStarted(source, names):
            phases = [PhaseStatus(name) for name in names]
            return Status("provisioning", source=source, phases=phases, gpus=status.gpus)
        case events.PhaseStarted(name):
            phase = next(phase for phase in status.phases if phase.name == name)
            phase.state, phase.started = "running", round(now, 3)
        case events.StepFinished(key, change, seconds) if phase:
            times = {"started": round(now - seconds, 3), "seconds": round(seconds, 3)}
            phase.steps.append({"key": key, "change": change, **times})
        case events.PhaseFinished(_, state, detail, seconds) if phase:
            phase.state, phase.detail, phase.seconds = state, detail, round(seconds, 3)
            status.activity = ""
        case events.Progress(text):
            status.activity = text
        case events.Warned(text) if text not in status.warnings:
            status.warnings.append(text)
        case events.GpusSeen(gpus):
            status.gpus = gpus
        case events.StateReached():
            _reach(status, event)
    return status


def _reach(status: Status, event: events.StateReached) -> None:
    if event.state == "ready" and status.error in status.warnings:
        status.warnings.remove(status.error)
    status.state, status.exit_code, status.error = event.state, event.exit_code, event.error
    status.hint, status.will_retry, status.activity = event.hint, event.transient, ""
    if interrupted := status.running_phase:
        interrupted.state, interrupted.detail = "failed", event.error
