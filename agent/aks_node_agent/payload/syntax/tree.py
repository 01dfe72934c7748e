"""Trees of plain values, and JSON as their source."""

import itertools
import json
from collections import Counter
from typing import Any

from aks_node_agent.payload import limits
from aks_node_agent.payload.findings import BadPayload, error, quoted


class Untyped(str):
    """Text from a syntax that does not tell `1.30` from "1.30". The field's type decides."""

    __slots__ = ()


def parse_json(text: str) -> Any:
    try:
        # Every number in the schema fits a double, and protobuf takes 1e3 for an integer.
        return bounded_copy(json.loads(text, object_pairs_hook=_object, parse_int=float))
    except RecursionError:
        limits.check_depth(limits.MAX_DEPTH + 1)
    except json.JSONDecodeError as problem:
        cut_off = problem.pos >= len(text.rstrip()) or problem.msg.startswith("Unterminated")
        hint = (
            "The file seems to be cut off."
            if cut_off
            else "JSON has no comments, single quotes or trailing commas."
        )
        place = f"line {problem.lineno}, column {problem.colno}"
        message = f"not valid JSON: {problem.msg.removesuffix(' at').removesuffix(' starting')}"
        raise BadPayload(error(place, "syntax", message, hint)) from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise repeated_key("", key)
    return members


def repeated_key(place: str, key: str) -> BadPayload:
    message = f"the key {quoted(key)} is given twice in one object"
    return BadPayload(error(place, "duplicate", message, "Keep one of them."))


def bounded_copy(tree: Any) -> Any:
    """A copy that is within the limits and in which no two places share a value."""
    values = itertools.count(1)

    def copy(node: Any, depth: int) -> Any:
        limits.check_values(next(values))
        limits.check_depth(depth)
        if isinstance(node, dict):
            return {str(key): copy(value, depth + 1) for key, value in node.items()}
        if isinstance(node, list):
            return [copy(value, depth + 1) for value in node]
        return node

    return copy(tree, 0)
