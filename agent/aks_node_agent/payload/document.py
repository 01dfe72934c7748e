"""A payload as it was found, before anything is unwrapped."""

from dataclasses import dataclass, field

USER_DATA = "IMDS user data"


@dataclass(frozen=True)
class Document:
    source: str
    """Where it came from, for messages: a path, `standard input` or `USER_DATA`."""
    content: bytes = field(repr=False)
