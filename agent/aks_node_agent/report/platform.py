"""What Azure reads of a run: provision.json and its marker, guest events and collected logs."""

import contextlib
import json
import time
from datetime import datetime, timedelta, timezone
from typing import Any

from aks_node_agent.config.failure import Failure
from aks_node_agent.config.text import with_hint
from aks_node_agent.host import records
from aks_node_agent.host.machine import Host
from aks_node_agent.host.records import Record
from aks_node_agent.report.boot_times import BootTimes
from aks_node_agent.report.status import Status

RESULT = records.PROVISION_RESULT.name
GUEST_EVENTS = records.GUEST_EVENTS.name.rpartition("/")[0]
LOG_COLLECTOR = "/opt/azure/containers/aks-log-collector.sh"

_LONGEST_EVENT = 3072
# The extension forwards only the last 4096 bytes of what prints this file.
_LONGEST_RESULT = 4000


def write_result(
    host: Host, status: Status, output: str, seconds: float, marker: Record, boot: BootTimes
) -> None:
    started = datetime.fromtimestamp(datetime.now(timezone.utc).timestamp() - seconds, timezone.utc)
    times = {**boot.dates, "CSEStartTime": started.strftime("%a %b %e %H:%M:%S UTC %Y")}
    datapoints = ("KernelStartTime", "CSEStartTime", "GuestAgentStartTime", "KubeletStartTime")
    result: dict[str, Any] = {
        "ExitCode": str(status.exit_code),
        "Output": output[-_LONGEST_RESULT:],
        "Error": with_hint(status.error, status.hint) if status.exit_code else "",
        "ExecDuration": str(round(seconds)),
        **{name: time for name, time in times.items() if name != "KubeletStartTime"},
        "SystemdSummary": _output_of(host, "systemd-analyze").strip()[:300],
        "BootDatapoints": {name: times[name] for name in datapoints},
    }
    # The log loses its start before the cause loses its end. One character takes up to 12 bytes.
    while (excess := len(json.dumps(result)) - _LONGEST_RESULT) > 0:
        cut = excess // 12 + 1
        if result["Output"]:
            result["Output"] = result["Output"][cut:]
        else:
            result["Error"] = result["Error"][:-cut]
    records.PROVISION_RESULT.write(host, json.dumps(result) + "\n")
    marker.write(host, b"")


def reported_exit_code(host: Host) -> int | None:
    return exit_code_in(records.PROVISION_RESULT.read(host) or b"")


def exit_code_in(result: bytes) -> int | None:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        if isinstance(code := json.loads(result)["ExitCode"], str):
            return int(code)
    return None


def write_guest_event(host: Host, task: str, message: str, seconds: float, *, ok: bool) -> None:
    ended = datetime.now(timezone.utc)
    event = {
        "Timestamp": _stamp(ended - timedelta(seconds=seconds)),
        "OperationId": _stamp(ended),
        "Version": "1.23",
        "TaskName": task,
        "EventLevel": "Informational" if ok else "Error",
        "Message": message[:_LONGEST_EVENT],
        "EventPid": "0",
        "EventTid": "0",
    }
    # Written outside the directory: the collector deletes the temporary files that it meets.
    staged = f"{GUEST_EVENTS}.new"
    host.files.write(staged, json.dumps(event))
    host.files.rename(staged, f"{GUEST_EVENTS}/{time.time_ns()}.json")


def link_logs(host: Host) -> None:
    """Link the logs and the image's description from where the image's log collector looks.

    It takes what is in the directories under /var/log/azure, not beside them.
    """
    for target in (*records.LINKED_LOGS, *host.files.glob(records.IMAGE_MANIFESTS)):
        link = records.log_link(target).name
        if host.files.mode(link) is None:
            with contextlib.suppress(OSError):  # a full disk must not hold the result back
                host.files.symlink(link, target)


def collect_logs(host: Host, seconds: float) -> None:
    """Run the image's log collector. No fault of it delays the result beyond `seconds`."""
    if not (host.files.mode(LOG_COLLECTOR) or 0) & 0o100:
        return
    output = records.LOG_COLLECTOR_OUTPUT
    try:
        result = host.run(LOG_COLLECTOR, timeout=seconds, check=False)
        output.write(host, result.stdout + result.stderr)
        problem = "" if result.ok else f"it exited with {result.status}; see {output.name}"
    except (Failure, OSError) as error:
        problem = str(error)
    if problem:
        host.warn(f"the log collector failed: {problem}")


def _output_of(host: Host, *argv: str) -> str:
    """Return a program's output, or nothing: these details must not hold the result back."""
    try:
        return host.run(*argv, timeout=10, check=False).stdout
    except Failure:
        return ""


def _stamp(moment: datetime) -> str:
    return moment.strftime("%Y-%m-%d %H:%M:%S.%f")[:-3]
