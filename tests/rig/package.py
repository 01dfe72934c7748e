"""The agent's package, as scripts/build makes it from the working tree or a released commit."""

import os
import shutil
from functools import partial
from pathlib import Path

from tests.rig.cache import cached
from tests.rig.guests import DEBIAN
from tests.rig.support import CHECKOUT, RigError, run

SOURCES = (
    "agent",
    "units",
    "packaging",
    "requirements/bundled.txt",
    "scripts/build",
    "CHANGELOG.md",
)


def package(guest):
    """Return a directory with agent.deb or agent.rpm, and bytecode.tar to unpack first.

    Compiling takes a minute under emulation. The package skips files whose bytecode is current.
    """
    inputs = [*(CHECKOUT / source for source in SOURCES), Path(__file__), guest]
    activity = f"Building the .{guest.package_kind}"
    return cached("package", inputs, partial(_build, CHECKOUT, guest), activity)


def released_package(commit):
    """Return a directory like that of `package`, built from a commit by its own scripts."""

    def build(directory):
        source, archive = directory / "source", directory / "source.tar"
        source.mkdir()
        run("git", "archive", f"--output={archive}", commit, cwd=CHECKOUT)
        run("tar", "-xf", archive, "-C", source)
        _build(source, DEBIAN, directory)
        shutil.rmtree(source)
        archive.unlink()

    activity = f"Building the .deb of {commit[:7]}"
    return cached("released-package", [commit, Path(__file__)], build, activity)


def has_commit(commit):
    try:
        run("git", "cat-file", "-e", f"{commit}^{{commit}}", cwd=CHECKOUT)
    except RigError:
        return False
    return True


def _build(source, guest, directory):
    unwanted = ("SOURCE_DATE_EPOCH", "PYTHONPATH")
    environment = {name: value for name, value in os.environ.items() if name not in unwanted}
    uncompressed = environment | {"DPKG_DEB_COMPRESSOR_TYPE": "none"}
    # Both kinds hold the same files, and the .deb is the easier one to unpack.
    kinds = {"deb", guest.package_kind}
    built = run(source / "scripts/build", "--out", directory, *kinds, env=uncompressed)
    for file in map(Path, built.splitlines()):
        file.rename(directory / f"agent{file.suffix}")
    root = directory / "root"
    run("dpkg-deb", "--extract", directory / "agent.deb", root)
    run(*guest.python(), "-m", "compileall", "-q", "-s", root, "-p", "/", root, env=environment)
    folders = [folder.relative_to(root) for folder in root.rglob("__pycache__")]
    run("tar", "--mode=u=rwX,go=rX", "-cf", directory / "bytecode.tar", "-C", root, *folders)
    run("rm", "-r", root)
