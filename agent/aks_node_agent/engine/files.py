"""Steps for files: whole files, links, directories, and our block of lines in a shared file."""

import hashlib
import re
from dataclasses import dataclass, field

from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.engine.step import Change, Claim, Step
from aks_node_agent.host import records
from aks_node_agent.host.files import as_bytes
from aks_node_agent.host.machine import Host

_BEGIN = "# BEGIN aks-node-agent\n"
_END = "# END aks-node-agent\n"
_BLOCK = re.compile(f"^{_BEGIN}.*?^{_END}", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class File(Step):
    path: str
    content: bytes | str = field(repr=False)
    mode: int = 0o644
    secret: bool = False
    """If True, a preview says that the file changes but shows no diff."""
    keep_original: bool = False
    """If True, save any file that the image has here, and restore it when ours is not wanted."""

    @property
    def key(self) -> str:
        return f"file:{self.path}"

    @property
    def claim(self) -> Claim:
        digest = hashlib.sha256(as_bytes(self.content)).hexdigest()
        return Claim("file", self.path, f"{self.mode:o}:{digest}")

    def diff(self, host: Host) -> Change | None:
        found, wanted = host.files.read(self.path), as_bytes(self.content)
        if found == wanted and host.files.mode(self.path) == self.mode:
            return None

        def write() -> None:
            if self.keep_original:
                _keep_original(host, self.path)
            host.files.write(self.path, wanted, self.mode)

        def detail() -> str:
            if found == wanted:
                return f"mode {self.mode:04o}"
            return "(holds secrets)" if self.secret else unified_diff(self.path, found, wanted)

        return Change(f"write {self.path}", write, detail, instant=True)

    def creates_file(self, host: Host) -> bool:
        return host.files.mode(self.path) is None and bool(self.diff(host))


@dataclass(frozen=True)
class Absent(Step):
    """A step that removes a file or link, or restores the original that `File` saved."""

    path: str

    @property
    def key(self) -> str:
        return f"file:{self.path}"

    def diff(self, host: Host) -> Change | None:
        files, original = host.files, _original(host, self.path)

        def restore() -> None:
            files.write(self.path, files.read(original) or b"", files.mode(original) or 0o644)

        def remove() -> None:
            files.remove(self.path)
            files.remove(f"{original}.none")

        if files.exists(original):
            same = files.read(original) == files.read(self.path)
            return None if same else Change(f"restore {self.path}", restore)
        return None if files.mode(self.path) is None else Change(f"remove {self.path}", remove)


@dataclass(frozen=True)
class Link(Step):
    path: str
    target: str

    @property
    def key(self) -> str:
        return f"file:{self.path}"

    @property
    def claim(self) -> Claim:
        return Claim("link", self.path, self.target)

    def diff(self, host: Host) -> Change | None:
        if host.files.link_target(self.path) == self.target:
            return None
        return Change(
            f"link {self.path} to {self.target}", lambda: host.files.symlink(self.path, self.target)
        )


@dataclass(frozen=True)
class Directory(Step):
    """A step that creates a directory. It is never removed, since others put files in it."""

    path: str
    mode: int | None = None
    """None accepts a directory of any mode, and makes a missing one 0755."""

    @property
    def key(self) -> str:
        return f"directory:{self.path}"

    def diff(self, host: Host) -> Change | None:
        files = host.files
        if files.path(self.path).is_dir() and self.mode in (None, files.mode(self.path)):
            return None
        return Change(
            f"make directory {self.path}",
            lambda: files.make_directory(self.path, self.mode or 0o755),
            instant=True,
        )


def unified_diff(path: str, old: bytes | None, new: bytes) -> str:
    import difflib

    before, after = (data.decode(errors="replace").splitlines() for data in (old or b"", new))
    source = "/dev/null" if old is None else path
    return "\n".join(difflib.unified_diff(before, after, source, path, lineterm=""))


def _original(host: Host, path: str) -> str:
    return (records.ORIGINALS / path).path(host)


def _keep_original(host: Host, path: str) -> None:
    files, original = host.files, _original(host, path)
    if files.exists(original) or files.exists(f"{original}.none"):
        return
    if (content := files.read(path)) is None:
        files.write(f"{original}.none", b"", 0o600)
    else:
        files.write(original, content, files.path(path).stat().st_mode & 0o7777)


@dataclass(frozen=True)
class Lines(Step):
    """A step that keeps a marked block of lines in a shared file, or removes it if there are none.

    The file's other lines and its mode stay as they are.
    """

    path: str
    lines: tuple[str, ...] = field(repr=False)
    at_top: bool = False
    """If True, a new block goes first, for files such as sshd_config where the first value wins."""
    mode: int = 0o644
    """The mode for a file that does not exist yet."""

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
        return Claim("lines", self.path, block_fingerprint(self.block)) if self.lines else None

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
            # Only our block: other people's lines may hold secrets that we do not know.
            lambda: unified_diff(self.path, as_bytes(block_in(old)), as_bytes(self.block)),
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


def block_fingerprint(block: str) -> str:
    return hashlib.sha256(as_bytes(block)).hexdigest()
