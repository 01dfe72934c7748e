"""The raw payload, and the size limits that keep parsing or rejecting any input fast."""

from dataclasses import dataclass, field
from typing import IO

from aks_node_agent.payload.findings import BadPayload, error

USER_DATA = "IMDS user data"

MAX_BYTES = 4 << 20
MAX_TEXT = 64 << 10
"""The length limit for one value that is not a file's content."""
MAX_DEPTH = 32
MAX_VALUES = 20_000
MAX_LAYERS = 32
MAX_FINDINGS = 200
# More unknown names than this are not typos, and finding a suggestion for each is slow.
MAX_GUESSES = 20


@dataclass(frozen=True)
class RawPayload:
    source: str
    """Where the payload came from, for messages: a path, `standard input` or `USER_DATA`."""
    content: bytes = field(repr=False)


def read_bounded(stream: IO[bytes]) -> bytes:
    """Read at most one byte past the size limit, which is enough to detect oversized content."""
    return stream.read(MAX_BYTES + 1)


def check_size(size: int) -> None:
    check_limit(size, MAX_BYTES, f"is larger than {MAX_BYTES >> 20} MiB when unpacked")


def check_depth(depth: int) -> None:
    check_limit(depth, MAX_DEPTH, f"is nested more than {MAX_DEPTH} levels deep")


def check_value_count(count: int) -> None:
    check_limit(count, MAX_VALUES, f"holds more than {MAX_VALUES} values")


def check_layers(count: int) -> None:
    check_limit(count, MAX_LAYERS, f"has more than {MAX_LAYERS} layers of encoding and MIME parts")


def check_limit(amount: int, most: int, reason: str) -> None:
    if amount > most:
        hint = "A real payload is far smaller: check that this is the right file."
        raise BadPayload(error("", "limit", f"the payload {reason}", hint))
