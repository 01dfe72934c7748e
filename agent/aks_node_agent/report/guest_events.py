"""Event files that Azure's guest agent collects as telemetry."""

import json
import time
from datetime import datetime, timedelta, timezone

from aks_node_agent.host.machine import Host

DIRECTORY = "/var/log/azure/Microsoft.Azure.Extensions.CustomScript/events"
_LONGEST_MESSAGE = 3072


def write_guest_event(host: Host, task: str, message: str, seconds: float, *, ok: bool) -> None:
    ended = datetime.now(timezone.utc)
    event = {
        "Timestamp": _stamp(ended - timedelta(seconds=seconds)),
        "OperationId": _stamp(ended),
        "Version": "1.23",
        "TaskName": task,
        "EventLevel": "Informational" if ok else "Error",
        "Message": message[:_LONGEST_MESSAGE],
        "EventPid": "0",
        "EventTid": "0",
    }
    # Written outside the directory: the collector deletes the temporary files that it meets.
    staged = f"{DIRECTORY}.new"
    host.files.write(staged, json.dumps(event))
    host.files.rename(staged, f"{DIRECTORY}/{time.time_ns()}.json")


def _stamp(moment: datetime) -> str:
    return moment.strftime("%Y-%m-%d %H:%M:%S.%f")[:-3]
