"""scripts/test-pythons: the fast tests on other versions of Python, fetched from conda-forge."""

import subprocess
import sys

import click

from tests.rig.cache import conda_prefix
from tests.rig.display import tidy_exit
from tests.rig.support import CHECKOUT, progress, run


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
    prefix = conda_prefix(f"python-{version}", [f"python={version}", "pygobject"])
    environment = CHECKOUT / ".venv" / "pythons" / version
    python = prefix / "bin/python"
    with progress(f"Setting up {run(python, '--version').strip()}"):
        run(python, "-m", "venv", "--system-site-packages", environment)
        install = [environment / "bin/pip", "install", "--quiet"]
        run(*install, "--no-compile", "--require-hashes", "-r", CHECKOUT / "requirements/dev.txt")
        run(*install, "--no-deps", "--no-build-isolation", "--editable", CHECKOUT)
    return environment


if __name__ == "__main__":
    test_pythons(prog_name="scripts/test-pythons")
