"""Things that are slow to build, kept outside the checkout and shared by all checkouts."""

import asyncio
import fcntl
import hashlib
import os
import shutil
import time
from contextlib import contextmanager
from pathlib import Path

from tests.rig.support import progress, say

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "aks-node-agent"
UNUSED_FOR = 24 * 60 * 60


@contextmanager
def locked(name, waiting_for):
    """Hold a lock of all this user's checkouts. Those who wait get it in the order they came."""
    queue = CACHE / f"{name}.queue"
    queue.mkdir(parents=True, exist_ok=True)
    place = queue / f"{time.time_ns()}-{os.getpid()}"
    with (CACHE / f"{name}.lock").open("a+") as lock, place.open("w") as ticket:
        # flock alone wakes its waiters in any order, so each also locks a ticket while it is here.
        fcntl.flock(ticket, fcntl.LOCK_EX)
        lock.seek(0)
        notice = [f"Waiting for {waiting_for}, held by {lock.read()}"]
        for earlier in sorted(path for path in queue.iterdir() if path < place):
            with earlier.open("a") as file:
                _acquire(file, notice)
            earlier.unlink(missing_ok=True)
        _acquire(lock, notice)
        lock.truncate(0)
        print(f"process {os.getpid()} in {Path.cwd()}", end="", file=lock, flush=True)
        yield


def _acquire(file, unsaid):
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        if unsaid:
            say(unsaid.pop())
        fcntl.flock(file, fcntl.LOCK_EX)


def holder(name):
    """The id of the process that has the lock, or had it last."""
    return int((CACHE / f"{name}.lock").read_text().split()[1])


def cached(kind, inputs, build, activity):
    """The directory that `build(directory)` fills, built once for each state of `inputs`.

    An input that is a path stands for the files under it; anything else for its text.
    """
    directory = CACHE / kind / _digest(inputs)
    complete = directory / ".complete"
    if not complete.exists():
        with locked(kind, f"the {kind} cache"):
            if not complete.exists():
                _evict(CACHE / kind)
                directory.mkdir(parents=True)
                with progress(activity):
                    build(directory)
                complete.touch()
    complete.touch()
    return directory


def conda_prefix(kind, packages):
    """A directory in which these packages of conda-forge are installed."""

    async def install(directory):
        import rattler

        machine = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], packages, virtual_packages=machine)
        await rattler.install(records, directory, show_progress=False)

    activity = f"Fetching {', '.join(packages)}"
    return cached(kind, packages, lambda directory: asyncio.run(install(directory)), activity)


def files_under(path):
    found = sorted(path.rglob("*")) if path.is_dir() else [path]
    return [file for file in found if file.is_file() and "__pycache__" not in file.parts]


def _digest(inputs):
    digest = hashlib.sha256()
    for item in inputs:
        if isinstance(item, Path):
            for file in files_under(item):
                digest.update(f"{file.relative_to(item)} {os.access(file, os.X_OK)}\0".encode())
                digest.update(file.read_bytes())
        else:
            digest.update(f"{item}\0".encode())
    return digest.hexdigest()[:16]


def _evict(parent):
    for entry in parent.glob("*"):
        complete = entry / ".complete"
        if not complete.exists() or time.time() - complete.stat().st_mtime > UNUSED_FOR:
            shutil.rmtree(entry)
