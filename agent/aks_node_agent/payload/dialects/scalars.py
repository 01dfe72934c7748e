"""Single values by protobuf's JSON rules, with the leniency that files written by people need."""

import contextlib
import math
import re
from enum import Enum
from typing import Any, TypeVar

from aks_node_agent.config.model.option import Form, Option
from aks_node_agent.config.secret import decode_base64, encode_base64
from aks_node_agent.payload.findings import (
    Finding,
    closest,
    did_you_mean,
    error,
    quoted,
    warning,
)
from aks_node_agent.payload.limits import MAX_BYTES, MAX_TEXT
from aks_node_agent.payload.syntax.tree import Untyped

E = TypeVar("E", bound=Enum)

INT32 = range(-(2**31), 2**31)
NUMBER = r"[-+]?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?"
TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_KINDS = {
    bool: "true or false",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
    bytes: "binary data",
    type(None): "null",
}


class Unreadable(Exception):
    """A value cannot be used. Whoever catches this knows the path that `finding` lacks."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.message)
        self.finding = finding


def wrong_type(value: Any, expected: str, hint: str) -> Unreadable:
    found = next((name for kind, name in _KINDS.items() if isinstance(value, kind)), "another type")
    message = f"must be {expected}" + ("" if isinstance(value, Untyped) else f", not {found}")
    return Unreadable(error("", "type", message, hint))


def text(value: Any, longest: int = MAX_TEXT) -> str:
    if not isinstance(value, str):
        raise wrong_type(value, "text", "Write one value, in quotes.")
    if len(value) > longest:
        hint = "Check that no quote is missing."
        raise Unreadable(error("", "limit", f"is longer than {longest} characters", hint))
    return str(value)


def truth(value: Any) -> bool:
    if isinstance(value, Untyped):
        value = TRUTHS.get(value.lower(), value)
    if not isinstance(value, bool):
        raise wrong_type(value, "true or false", "Write true or false, without quotes.")
    return value


def number(value: Any) -> float:
    if isinstance(value, str) and re.fullmatch(NUMBER, value):
        value = float(value)
    if not (isinstance(value, float) and math.isfinite(value)):
        raise Unreadable(error("", "type", "must be a number", "Write digits, with no unit."))
    return value


def integer(value: Any) -> int:
    if not (amount := number(value)).is_integer() or int(amount) not in INT32:
        hint = f"It can be from {INT32[0]} to {INT32[-1]}."
        raise Unreadable(error("", "type", "must be a whole number of 32 bits", hint))
    return int(amount)


def base64_text(value: Any) -> str:
    """Base64 on one line and padded. What does not decode is left for validation to judge."""
    written = text(value, MAX_BYTES)
    if "-----BEGIN " in written:
        return encode_base64(written.encode(errors="replace"))
    with contextlib.suppress(ValueError):
        return encode_base64(decode_base64(written))
    return written


def enum_name(member: Enum) -> str:
    """The name in JSON: `VM_TYPE_VMSS` for `VmType.VMSS`."""
    prefix = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(member).__name__).upper()
    return f"{prefix}_{member.name}"


def enum_member(value: Any, kind: type[E]) -> E:
    if isinstance(value, bool) or not isinstance(value, str | float):
        raise wrong_type(value, "a name or a number", _one_of([enum_name(each) for each in kind]))
    written = f"{value:g}" if isinstance(value, float) else value
    for member in kind:
        if written.strip().upper() in ("", enum_name(member), member.name, str(member.value)):
            return member
    names = [enum_name(member) for member in kind][1:]
    suggestion = closest(written, [*names, *(member.name.lower() for member in kind)])
    raise Unreadable(_unknown_value(written, suggestion, names))


def choice(declared: Option, value: Any, _kind: object) -> str:
    written = text(value)
    for known in ("", *declared.one_of):
        if written.strip().lower() == known.lower():
            return known
    if declared.form is Form.CHOICE:
        return written  # Validation refuses it.
    raise Unreadable(_unknown_value(written, closest(written, declared.one_of), declared.one_of))


def _unknown_value(written: str, suggestion: str, known: list[str] | tuple[str, ...]) -> Finding:
    message = f"unknown value {quoted(written)}, ignored{did_you_mean(suggestion)}"
    return warning("", "unknown-value", message, "" if suggestion else _one_of(known))


def _one_of(names: list[str] | tuple[str, ...]) -> str:
    return f"The values are {', '.join(names)}."
