"""File locks between the agent's processes. Take `run` before `mig`, never the other way."""

import contextlib
import fcntl
import math
import os
from collections.abc import Iterator
from typing import Literal

from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.host.machine import Host

_POLL_SECONDS = 0.1
_HOLDERS = {"run": "provisioning run", "mig": "partitioner"}


@contextlib.contextmanager
def locked(host: Host, name: Literal["run", "mig"], *, wait: float) -> Iterator[None]:
    """Hold the lock, waiting up to `wait` seconds for it. It is released if the process dies."""
    path = host.files.path(f"{host.settings.run_dir}/{name}.lock")
    try:
        host.files.make_directory(host.settings.run_dir)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except PermissionError as error:
        raise Failure(f"cannot write {path}", ExitCode.USAGE, hint="Run this as root.") from error
    try:
        waiting = host.within(wait)
        # A health check holds the locks for less than this, and is not worth a message.
        announce_at = host.clock.now() + 1
        while not _try_lock(descriptor):
            holder = f"another {_HOLDERS[name]} (process {path.read_text().strip() or 'unknown'})"
            if waiting.time_left <= 0:
                raise Failure(f"{holder} is still running", ExitCode.TIMEOUT, transient=True)
            if host.clock.now() >= announce_at:
                host.progress(f"waiting for {holder}")
                announce_at = math.inf
            waiting.sleep(_POLL_SECONDS)
        with contextlib.suppress(OSError):  # the PID is only for messages, and /run may be full
            os.ftruncate(descriptor, 0)
            os.write(descriptor, b"%d\n" % os.getpid())
        yield
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
