"""`scripts/test --vm --resume`, in a repository whose two test files need no VM."""

import os
import subprocess
import sys

import pytest

from tests.rig.support import CHECKOUT

GIT = ("git", "-c", "user.name=test", "-c", "user.email=test@localhost")


@pytest.fixture
def checkout(tmp_path):
    (tests := tmp_path / "checkout/tests/e2e").mkdir(parents=True)
    (tests / "test_a.py").write_text("def test_a(): pass\n")
    (tests / "test_b.py").write_text("import os\ndef test_b(): assert os.environ['B_PASSES']\n")
    (tmp_path / "checkout/.gitignore").write_text(".*\n__pycache__\n")
    (tmp_path / "checkout/.venv").symlink_to(sys.prefix)
    for command in (("init",), ("add", "."), ("commit", "-m", "First")):
        subprocess.run((*GIT, *command), cwd=tmp_path / "checkout", check=True)
    return tmp_path / "checkout"


def run(checkout, *arguments, b_passes="yes"):
    """The exit status, and the last word of each file's result."""
    environment = {"XDG_CACHE_HOME": str(checkout.parent), "B_PASSES": b_passes}
    environment |= {"PATH": os.environ["PATH"], "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = (CHECKOUT / "scripts/test-vm-files", *arguments)
    done = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)
    return done.returncode, [line.split()[-1] for line in done.stdout.splitlines()[-2:]]


def test_only_the_files_that_have_passed_on_this_commit_are_left_out(checkout):
    assert run(checkout, b_passes="") == (1, ["s", "FAILED"])
    assert run(checkout, "--resume") == (0, ["earlier", "s"])
    (checkout / "new").touch()
    assert run(checkout, "--resume") == (64, [])
    for command in (("add", "."), ("commit", "-m", "Second")):
        subprocess.run((*GIT, *command), cwd=checkout, check=True)
    assert run(checkout, "--resume") == (0, ["s", "s"])
