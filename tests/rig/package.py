"""The agent's .deb, as scripts/build makes it from the working tree."""

import os
import sys
from pathlib import Path

from tests.rig.cache import cached
from tests.rig.support import CHECKOUT, run

GUEST_PATH = "/root/aks-node-agent.deb"
SOURCES = ("agent", "units", "packaging", "requirements/bundled.txt", "scripts/build")


def package():
    """A directory with agent.deb, and bytecode.tar to unpack before it is installed.

    Compiling takes a minute under emulation. The package skips files whose bytecode is current.
    """
    inputs = [*(CHECKOUT / source for source in SOURCES), Path(__file__)]
    return cached("package", inputs, _build, "Building the .deb")


def _build(directory):
    environment = {name: value for name, value in os.environ.items() if name != "SOURCE_DATE_EPOCH"}
    uncompressed = environment | {"DPKG_DEB_COMPRESSOR_TYPE": "none"}
    built = run(CHECKOUT / "scripts/build", "--out", directory, "deb", env=uncompressed)
    deb = Path(built.strip()).rename(directory / "agent.deb")
    root = directory / "root"
    run("dpkg-deb", "--extract", deb, root)
    run(sys.executable, "-m", "compileall", "-qj0", "-s", root, "-p", "/", root, env=environment)
    folders = [folder.relative_to(root) for folder in root.rglob("__pycache__")]
    run("tar", "--mode=u=rwX,go=rX", "-cf", directory / "bytecode.tar", "-C", root, *folders)
    run("rm", "-r", root)
