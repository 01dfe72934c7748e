"""Hides a payload's secrets in text from elsewhere, such as another program's error message."""

from collections.abc import Iterable

from aks_node_agent.config.secret import HIDDEN
from aks_node_agent.config.text import printable

# Hiding a shorter one would garble every line, and the gaps would spell it out.
_SHORTEST = 4


class Redactor:
    def __init__(self) -> None:
        self._secrets: list[str] = []

    def learn(self, secrets: Iterable[str]) -> None:
        known = {secret for secret in secrets if len(secret) >= _SHORTEST}
        known |= {secret.replace("%", "%%") for secret in known}  # as a unit file spells it
        # Longest first, because one may hold another.
        self._secrets = sorted({*self._secrets, *known}, key=len, reverse=True)

    def finds_secret(self, text: str) -> bool:
        return any(secret in text for secret in self._secrets)

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, HIDDEN)
        return printable(text)
