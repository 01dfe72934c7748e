"""Makes text from payloads and other programs safe to show."""

import re

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would act on or D-Bus would refuse."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
