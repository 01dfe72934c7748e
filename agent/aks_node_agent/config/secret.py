"""The two kinds of payload text that are not plain: base64, and secrets."""

import base64
from dataclasses import dataclass

HIDDEN = "<hidden>"


def decode_base64(text: str) -> bytes:
    """Decode standard base64, wrapped or unpadded. Anything else raises ValueError."""
    packed = "".join(text.split()).rstrip("=")
    return base64.b64decode(packed + "=" * (-len(packed) % 4), validate=True)


def encode_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


@dataclass(frozen=True)
class Base64:
    """A file's content as the payload spells it. Validation makes sure that it decodes."""

    encoded: str = ""

    def __bool__(self) -> bool:
        return bool(self.encoded)

    def decoded(self) -> bytes:
        return decode_base64(self.encoded)

    def text(self) -> str:
        """The content as text that `Files.write` turns back into the same bytes."""
        return self.decoded().decode(errors="surrogateescape")


class Secret:
    """Text that shows only to code that asks for it by name.

    This is no dataclass, so that `dataclasses.asdict` cannot open it either.
    """

    __slots__ = ("_value",)

    def __init__(self, value: str = "") -> None:
        self._value = value

    def reveal(self) -> str:
        return self._value

    def __bool__(self) -> bool:
        return bool(self._value)

    def __repr__(self) -> str:
        return HIDDEN

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Secret) and self._value == other._value

    def __hash__(self) -> int:
        return hash(self._value)


class Base64Secret(Secret):
    """A secret that the payload spells in base64, which is also what `reveal` gives."""

    __slots__ = ()

    def decoded(self) -> bytes:
        return decode_base64(self._value)
