"""provision.json and its marker: how the platform learns the result of a run."""

import contextlib
import json
from datetime import datetime, timezone
from typing import Any

from aks_node_agent.config.failure import Failure
from aks_node_agent.host.machine import Host
from aks_node_agent.host.systemd import KUBELET_UNIT
from aks_node_agent.report.status import Status

RESULT = "/var/log/azure/aks/provision.json"
COMPLETE = "/opt/azure/containers/provision.complete"
BASE_COMPLETE = "/opt/azure/containers/base_prep.complete"

# The extension forwards only the last 4096 bytes of what prints this file.
_LONGEST = 4000
_UNIT_STARTS = {
    "CloudInitLocalStartTime": "cloud-init-local.service",
    "CloudInitStartTime": "cloud-init.service",
    "CloudFinalStartTime": "cloud-final.service",
    "NetworkdStartTime": "systemd-networkd.service",
    "GuestAgentStartTime": "walinuxagent.service",
    "KubeletStartTime": KUBELET_UNIT,
}


def write_verdict(host: Host, status: Status, output: str, seconds: float, marker: str) -> None:
    started = datetime.fromtimestamp(datetime.now(timezone.utc).timestamp() - seconds, timezone.utc)
    times = {**_boot_times(host), "CSEStartTime": started.strftime("%a %b %e %H:%M:%S UTC %Y")}
    datapoints = ("KernelStartTime", "CSEStartTime", "GuestAgentStartTime", "KubeletStartTime")
    result: dict[str, Any] = {
        "ExitCode": str(status.exit_code),
        "Output": output[-_LONGEST:],
        "Error": " ".join(filter(None, (status.error, status.hint))) if status.exit_code else "",
        "ExecDuration": str(round(seconds)),
        **{name: time for name, time in times.items() if name != "KubeletStartTime"},
        "SystemdSummary": _output_of(host, "systemd-analyze").strip()[:300],
        "BootDatapoints": {name: times[name] for name in datapoints},
    }
    # The log loses its start before the cause loses its end. One character takes up to 12 bytes.
    while (excess := len(json.dumps(result)) - _LONGEST) > 0:
        cut = excess // 12 + 1
        if result["Output"]:
            result["Output"] = result["Output"][cut:]
        else:
            result["Error"] = result["Error"][:-cut]
    host.files.write(RESULT, json.dumps(result) + "\n")
    host.files.write(marker, b"")


def recorded_exit_code(host: Host) -> int | None:
    return exit_code_in(host.files.read(RESULT) or b"")


def exit_code_in(result: bytes) -> int | None:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        if isinstance(code := json.loads(result)["ExitCode"], str):
            return int(code)
    return None


def _boot_times(host: Host) -> dict[str, str]:
    """Each is empty where systemd does not know it."""
    show = ("systemctl", "show", "--property=Id,ExecMainStartTimestamp")
    units = {**_UNIT_STARTS, "waagent": "waagent.service"}  # the guest agent on Azure Linux
    starts = {}
    for block in _output_of(host, *show, *units.values()).split("\n\n"):
        shown = dict(line.partition("=")[::2] for line in block.splitlines())
        starts[shown.get("Id")] = shown.get("ExecMainStartTimestamp", "").replace("n/a", "")
    times = {name: starts.get(unit, "") for name, unit in units.items()}
    waagent = times.pop("waagent")
    times["GuestAgentStartTime"] = times["GuestAgentStartTime"] or waagent
    kernel = _output_of(host, "systemctl", "show", "--property=KernelTimestamp", "--value")
    return {"KernelStartTime": kernel.strip(), **times}


def _output_of(host: Host, *argv: str) -> str:
    """These only adorn the verdict, so nothing that goes wrong with them may hold it back."""
    try:
        return host.run(*argv, timeout=10, check=False).stdout
    except Failure:
        return ""
