"""Versioned JSON records in the state directory, readable by root alone."""

import contextlib
import json
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.host.machine import Host

FORMAT = 1
T = TypeVar("T")


def record_path(host: Host, name: str) -> str:
    return f"{host.settings.state_dir}/{name}.json"


def save(host: Host, name: str, record: dict[str, Any]) -> None:
    content = json.dumps({"format": FORMAT, "crc32": _checksum(record), **record})
    host.files.write(record_path(host, name), content, 0o600)


def load(host: Host, name: str, build: Callable[[dict[str, Any]], T]) -> T | None:
    """The record, or None. A damaged one is set aside; a newer release's is left alone."""
    path = record_path(host, name)
    if (content := host.files.read(path)) is None:
        return None
    try:
        record = json.loads(content)
        if (version := record.pop("format")) > FORMAT:
            raise Failure(
                f"{path} has format {version}, and this release reads formats up to {FORMAT}",
                ExitCode.BAD_INPUT,
                hint="Install the newer aks-node-agent again.",
            )
        if "crc32" in record and record.pop("crc32") != _checksum(record):
            raise ValueError("wrong checksum")
        return build(record)
    except (ValueError, KeyError, TypeError, AttributeError):
        with contextlib.suppress(OSError):  # on a read-only disk it is only passed over
            host.files.rename(path, f"{path}.damaged")
        host.warn(f"{path} was damaged and has been set aside as {path}.damaged")
        return None


def _checksum(record: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(record).encode())
