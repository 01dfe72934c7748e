"""Our own block of lines in a file that is shared with the OS."""

import hashlib
import re
from dataclasses import dataclass, field

from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.engine.step import Change, Claim, Step
from aks_node_agent.host.files import as_bytes
from aks_node_agent.host.machine import Host
from aks_node_agent.steps.file import unified_diff

_BEGIN = "# BEGIN aks-node-agent\n"
_END = "# END aks-node-agent\n"
_BLOCK = re.compile(f"^{_BEGIN}.*?^{_END}", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Lines(Step):
    """The file's other lines and its mode stay as they are. No lines means no block."""

    path: str
    lines: tuple[str, ...] = field(repr=False)
    at_top: bool = False
    """For files such as sshd_config, where the first value wins."""
    mode: int = 0o644
    """Only for a file that does not exist yet."""

    def __post_init__(self) -> None:
        if any("\n" in line for line in self.lines):
            raise Failure(f"a value for {self.path} holds a line break", ExitCode.BAD_INPUT)

    @property
    def key(self) -> str:
        return f"file:{self.path}"

    @property
    def block(self) -> str:
        return _BEGIN + "".join(f"{line}\n" for line in self.lines) + _END if self.lines else ""

    @property
    def claim(self) -> Claim | None:
        return Claim("lines", self.path, fingerprint(self.block)) if self.lines else None

    def diff(self, host: Host) -> Change | None:
        old = host.files.text(self.path)
        if block_in(old) == self.block:
            return None
        new = self._placed_in(old)

        def write() -> None:
            path = host.files.path(self.path)
            mode = path.stat().st_mode & 0o7777 if path.exists() else self.mode
            host.files.write(self.path, new, mode)

        return Change(
            f"edit {self.path}",
            write,
            lambda: unified_diff(self.path, as_bytes(old), as_bytes(new)),
        )

    def _placed_in(self, text: str) -> str:
        if block_in(text):
            return _BLOCK.sub(lambda _: self.block, text, count=1)
        if self.at_top:
            return self.block + text
        return text + ("\n" if text and not text.endswith("\n") else "") + self.block


def block_in(text: str) -> str:
    match = _BLOCK.search(text)
    return match[0] if match else ""


def fingerprint(block: str) -> str:
    return hashlib.sha256(as_bytes(block)).hexdigest()
