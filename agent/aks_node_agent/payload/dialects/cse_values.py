"""Variables whose text is spelt otherwise than their field's value.

Each function gives what JSON would hold for the field, or None for nothing.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from aks_node_agent.config.model.option import Option, is_list, is_map
from aks_node_agent.payload.dialects import scalars
from aks_node_agent.payload.findings import error, quoted
from aks_node_agent.payload.syntax.tree import Untyped

Warn = Callable[[str], None]

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_MEGABYTES = {"": 1, "M": 1, "G": 1024}
_ULIMITS = {"LimitNOFILE": "no_file", "LimitMEMLOCK": "max_locked_memory"}


def field_value(declared: Option, text: str, warn: Warn) -> Any:
    if special := _SPECIAL.get(declared.variable):
        return special(text)
    if declared.variable == "KUBELET_FLAGS":
        return _flags(text, warn)
    if is_map(declared.kind):
        pairs = (pair.partition("=") for pair in text.split(",") if pair.strip())
        return {key.strip(): value.strip() for key, _, value in pairs}
    if is_list(declared.kind):
        entries = [entry.strip() for entry in text.split(",")]
        # An empty MIG name is kept, for validation to refuse.
        return entries if "MIG" in declared.variable else [entry for entry in entries if entry]
    return Untyped(text)


def ulimits(text: str, warn: Warn) -> dict[str, str]:
    """A unit's `[Service]` section, with spaces for its line breaks."""
    found = {}
    for word in text.split():
        key, _, value = word.partition("=")
        if key in _ULIMITS:
            found[_ULIMITS[key]] = value
        elif word != "[Service]":
            warn(f"{quoted(key)} is ignored: only {' and '.join(_ULIMITS)} are read")
    return found


def _flags(text: str, warn: Warn) -> dict[str, str]:
    flags: dict[str, str] = {}
    words = text.split()[::-1]
    while words:
        name, equals, value = words.pop().partition("=")
        if not name.startswith("-"):
            warn("a stray word that is no flag is ignored")
            continue
        if not equals:
            value = words.pop() if words and not re.match(r"-\D", words[-1]) else "true"
        if flags.get(name, value) != value:
            warn(f"{quoted(name)} is given twice, and the last value is used")
        flags[name] = value
    return flags


def _when_true(value: str) -> Callable[[str], str | None]:
    return lambda text: value if scalars.truth(Untyped(text)) else None


def _scaled(units: Mapping[str, int], example: str) -> Callable[[str], float]:
    def convert(text: str) -> float:
        match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)(\D?)", text)
        if not match or match[2] not in units:
            hint = f"Write it like {example}."
            raise scalars.Unreadable(error("", "type", "is no number with a known unit", hint))
        return float(round(float(match[1]) * units[match[2]]))

    return convert


_SPECIAL: dict[str, Callable[[str], Any]] = {
    "DISABLE_SSH": lambda text: not scalars.truth(Untyped(text)),
    "ENABLE_SECURE_TLS_BOOTSTRAPPING": _when_true("SECURE_TLS_BOOTSTRAPPING"),
    "HAS_KUBELET_DISK_TYPE": _when_true("TEMP_DISK"),
    "IS_CUSTOM_CLOUD": _when_true("akscustom"),
    "CSE_TIMEOUT": _scaled(_SECONDS, "900 or 15m"),
    "LOCALDNS_CPU_LIMIT": _scaled({"%": 10}, "200.0%"),
    "LOCALDNS_MEMORY_LIMIT": _scaled(_MEGABYTES, "128M"),
}
