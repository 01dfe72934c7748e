"""Where a VM's payload is looked for, in order of precedence."""

from collections.abc import Iterator

from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.host import imds
from aks_node_agent.host.machine import Host
from aks_node_agent.payload.document import USER_DATA, Document
from aks_node_agent.payload.envelopes import PAYLOAD_FILES
from aks_node_agent.payload.findings import BadPayload, EmptyDocument, NoPayload
from aks_node_agent.payload.limits import read_bounded

CUSTOM_DATA_FILES = (
    "/var/lib/waagent/ovf-env.xml",
    "/var/lib/waagent/CustomData",
    "/var/lib/cloud/instance/user-data.txt",
)
WATCHED_PATHS = (*PAYLOAD_FILES, *CUSTOM_DATA_FILES)

# Boothooks and cloud-init write in place, so a file that cannot be read may not be whole yet.
_LOOKS = 10
_SECONDS_BETWEEN_LOOKS = 0.3


def find(host: Host, *, written_after: float | None = None) -> Document | None:
    """The first source that holds a payload. A broken one counts: `read` then says what is wrong.

    Files last changed before the wall-clock time `written_after` are passed over.
    """
    told = set()
    for document, problem in _candidates(host, written_after):
        if not isinstance(problem, NoPayload):
            return document
        finding = problem.findings[0]
        # The same custom data lies in up to three files.
        if not isinstance(problem, EmptyDocument) and finding not in told:
            told.add(finding)
            host.warn(f"{document.source}: {finding}")
    return None


def _candidates(
    host: Host, written_after: float | None
) -> Iterator[tuple[Document, BadPayload | None]]:
    for path in WATCHED_PATHS:
        if settled := _settled(host, path, written_after):
            yield settled
    if content := imds.user_data(host):
        document = Document(USER_DATA, content)
        yield document, _problem_of(document)


def _settled(
    host: Host, path: str, written_after: float | None
) -> tuple[Document, BadPayload | None] | None:
    for look in range(_LOOKS):
        if look:
            host.sleep(_SECONDS_BETWEEN_LOOKS)
        if (document := _read_file(host, path, written_after)) is None:
            return None
        problem = _problem_of(document)
        if problem is None or (isinstance(problem, NoPayload) and path in CUSTOM_DATA_FILES):
            break
    assert document is not None
    return document, problem


def _read_file(host: Host, path: str, written_after: float | None) -> Document | None:
    file = host.files.path(path)
    try:
        if written_after is not None and file.stat().st_mtime < written_after:
            return None
        with file.open("rb") as stream:
            return Document(path, read_bounded(stream))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as problem:
        hint = "Run this as root." if isinstance(problem, PermissionError) else ""
        cause = f"cannot read {path}: {problem.strerror}"
        raise Failure(cause, ExitCode.BAD_INPUT, hint=hint) from problem


def _problem_of(document: Document) -> BadPayload | None:
    from aks_node_agent.payload.reader import read_unvalidated

    try:
        read_unvalidated(document)
    except BadPayload as problem:
        return problem
    return None
