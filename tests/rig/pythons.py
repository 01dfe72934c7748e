"""scripts/test-pythons: the fast tests on other versions of Python, fetched from conda-forge."""

import subprocess
import sys

import click

from tests.rig.cache import conda_prefix
from tests.rig.display import tidy_exit
from tests.rig.support import CHECKOUT, progress, run

# The system packages take these from the distro. The versions are those in AgentBaker's release
# notes: Ubuntu 22.04 has Python 3.10; Ubuntu 24.04 and Azure Linux 3 have 3.12.
# conda-forge lacks 22.04's PyGObject, 3.42, for 3.10. scripts/test uses that one: Debian 12 has it.
IMAGE_LIBRARIES = {
    "3.10": ["pygobject", "pyyaml=5.4.1", "requests=2.25.1", "urllib3=1.26.5"],
    "3.12": ["pygobject=3.48", "pyyaml=6.0.1", "requests=2.31.0", "urllib3=2.0.7"],
}


@click.command(context_settings={"ignore_unknown_options": True})
@click.option("--python", "versions", multiple=True, default=("3.10", "3.12", "3"))
@click.argument("pytest_arguments", nargs=-1)
def test_pythons(versions, pytest_arguments):
    """Run the tests that need no VM on each version of Python. `3` is the newest."""
    failed = []
    with tidy_exit():
        for version in versions:
            pytest = [_environment(version) / "bin/python", "-m", "pytest", "--ignore=tests/e2e"]
            if subprocess.call([*pytest, *(pytest_arguments or ("-q", "-n", "auto"))]):
                failed.append(version)
    sys.exit(f"Failed on Python {', '.join(failed)}" if failed else 0)


def _environment(version):
    libraries = IMAGE_LIBRARIES.get(version, ["pygobject"])
    prefix = conda_prefix(f"python-{version}", [f"python={version}", *libraries])
    environment = CHECKOUT / ".venv" / "pythons" / f"{version}-{prefix.name}"
    python = prefix / "bin/python"
    with progress(f"Setting up {run(python, '--version').strip()}"):
        run(python, "-m", "venv", "--system-site-packages", environment)
        install = [environment / "bin/pip", "install", "--quiet"]
        run(*install, "--no-compile", "--require-hashes", "-r", CHECKOUT / "requirements/dev.txt")
        run(*install, "--no-deps", "--no-build-isolation", "--editable", CHECKOUT)
        # The locked copies would hide the image's. pip removes nothing outside the environment.
        names = [library.partition("=")[0] for library in libraries]
        run(environment / "bin/pip", "uninstall", "--yes", *names)
    return environment


if __name__ == "__main__":
    test_pythons(prog_name="scripts/test-pythons")
