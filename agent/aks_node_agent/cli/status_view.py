"""The status on one screen."""

from itertools import groupby
from typing import Any

from aks_node_agent.cli.output import show
from aks_node_agent.report.status import Status, describe_drift

_COLOURS = {
    **dict.fromkeys(("ready", "done"), "green"),
    **dict.fromkeys(("degraded", "reboot-pending", "running"), "yellow"),
    "failed": "red",
}


def show_status(status: Status) -> None:
    code = f" (exit code {status.exit_code})" if status.exit_code else ""
    retry = ", will try again" if status.will_retry else ""
    show(f"State:    {status.state}{code}{retry}", colour=_COLOURS.get(status.state))
    for label, text in (("Payload", status.source), ("Cause", status.error), ("Hint", status.hint)):
        if text:
            show(f"{label + ':':<10}{text}")
    if status.phases:
        show()
    for phase in status.phases:
        seconds = f"{phase.seconds:.1f} s" if phase.state in ("done", "failed") else ""
        detail = status.activity if phase.state == "running" else phase.detail
        line = f"  {phase.name:<16}{phase.state:<8}{seconds:>8}  {detail}"
        show(line.rstrip(), colour=_COLOURS.get(phase.state))
    _section("GPUs", _gpu_lines(status.gpus))
    _section("Warnings", status.warnings, "yellow")
    _section(
        "Drift (`aks-node-agent apply` repairs it)", [*map(describe_drift, status.drift)], "yellow"
    )


def _section(title: str, lines: list[str], colour: str | None = None) -> None:
    if lines:
        show(f"\n{title}:")
    for line in lines:
        show(f"  {line}", colour=colour)


def _gpu_lines(gpus: list[dict[str, Any]]) -> list[str]:
    lines = []
    for description, alike in groupby(gpus, _describe_gpu):
        first, *others = (gpu["index"] for gpu in alike)
        lines.append(f"{f'{first}-{others[-1]}' if others else first:<5}{description}")
    return lines


def _describe_gpu(gpu: dict[str, Any]) -> str:
    instances = ", ".join(f"{it['profile']} at {it['start']}" for it in gpu["instances"])
    return f"{gpu['name']}, MIG {gpu['mig_mode']}" + (f": {instances}" if instances else "")
