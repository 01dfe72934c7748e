"""Versioned JSON records in the state directory, readable by root alone."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.host.machine import Host

FORMAT = 1
T = TypeVar("T")


def record_path(host: Host, name: str) -> str:
    return f"{host.settings.state_dir}/{name}.json"


def save(host: Host, name: str, record: dict[str, Any]) -> None:
    host.files.write(record_path(host, name), json.dumps({"format": FORMAT, **record}), 0o600)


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
        return build(record)
    except (ValueError, KeyError, TypeError, AttributeError):
        host.files.rename(path, f"{path}.damaged")
        host.warn(f"{path} was damaged and has been set aside as {path}.damaged")
        return None
