"""structlog, writing to the journal in its native protocol, so that fields can be matched."""

import struct
import sys
from collections.abc import MutableMapping
from typing import Any

import structlog

from aks_node_agent.host.datagram import send
from aks_node_agent.host.machine import Host

_SOCKET = "/run/systemd/journal/socket"
_PRIORITIES = {"debug": 7, "info": 6, "warning": 4, "error": 3}
# Keeps an entry within one datagram.
_LONGEST_VALUE = 16_000


class _JournalWriter:
    def __init__(self, address: str, stderr_otherwise: bool) -> None:
        self._address = address
        self._stderr_otherwise = stderr_otherwise

    def write(self, **entry: object) -> None:
        datagram = b"".join(_field(name, value) for name, value in entry.items() if value != "")
        if not send(self._address, datagram) and self._stderr_otherwise:
            print(entry["MESSAGE"], file=sys.stderr, flush=True)

    debug = info = warning = error = write


def _field(name: str, value: object) -> bytes:
    # The length-prefixed form, in which no value can pose as another field.
    data = str(value).encode()[:_LONGEST_VALUE]
    return name.encode() + b"\n" + struct.pack("<Q", len(data)) + data + b"\n"


def _journal_fields(_logger: object, level: str, entry: MutableMapping[str, Any]) -> dict[str, Any]:
    entry.update(message=entry.pop("event"), priority=_PRIORITIES[level])
    return {name.upper(): value for name, value in entry.items()}


def journal_logger(host: Host, *, stderr_otherwise: bool) -> Any:
    writer = _JournalWriter(str(host.files.path(_SOCKET)), stderr_otherwise)
    return structlog.wrap_logger(writer, [_journal_fields], syslog_identifier="aks-node-agent")
