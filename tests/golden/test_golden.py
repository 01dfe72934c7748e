"""Each OS.NAME.json here is a payload, and OS.NAME.txt is the tree that `render` makes of it.

After a deliberate change: UPDATE_GOLDEN=1 scripts/test tests/golden
"""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from aks_node_agent.cli import invoke

HERE = Path(__file__).parent
CASES = sorted(path.stem for path in HERE.glob("*.json"))
WIDEST_LINE = 140
LONGEST_SCRIPT = 5


@pytest.fixture(params=CASES)
def case(request):
    return request.param


@pytest.fixture
def tree(case, tmp_path):
    system = case.rpartition(".")[0]
    arguments = [str(HERE / f"{case}.json"), "--out", str(tmp_path / "node"), "--os", system]
    assert invoke(["render", *arguments]) == 0
    return tmp_path / "node"


def described(path, root):
    name = f"/{path.relative_to(root)}"
    if path.is_symlink():
        return f"=== {name} -> {path.readlink()}\n"
    lines = path.read_text().splitlines()
    if len(lines) > LONGEST_SCRIPT and lines[0].startswith("#!"):
        lines = [lines[0], "[the same script for every payload]"]
    shown = (line if len(line) <= WIDEST_LINE else f"{line[:WIDEST_LINE]}[...]" for line in lines)
    return "\n".join([f"=== {name} {path.stat().st_mode & 0o7777:04o}", *shown, ""])


def test_the_tree_is_as_recorded(case, tree, guard):
    paths = sorted(path for path in tree.rglob("*") if path.is_symlink() or path.is_file())
    found = "\n".join(described(path, tree) for path in paths)
    recorded = HERE / f"{case}.txt"
    if os.environ.get("UPDATE_GOLDEN"):
        guard.writable.append(recorded)
        recorded.write_text(found)
    assert found == recorded.read_text()


def test_systemd_accepts_every_unit(tree):
    units = tree / "etc/systemd/system"
    ours = {path.name.removesuffix(".d") for path in units.iterdir()}
    shutil.copytree("/lib/systemd/system", tree / "lib/systemd/system", symlinks=True)
    for name in ours:
        if not (units / name).exists():  # The image has the unit, and we only add to it.
            (units / name).write_text(
                "[Service]\nExecStart=/bin/true\n" * name.endswith("service") + "[Unit]\n"
            )
    verify = ("systemd-analyze", "verify", "--man=no", "--generators=no", f"--root={tree}", *ours)
    said = subprocess.run(verify, capture_output=True, text=True).stderr.splitlines()
    # The tree holds no programs, and few units beside our own.
    expected = ("is not executable", "not found")
    assert [name for name in ours if f"Unit {name} not found." in "".join(said)] == []
    assert [line for line in said if not any(words in line for words in expected)] == []


def test_bash_accepts_every_script(tree):
    scripts = list(tree.glob("opt/azure/containers/*.sh"))
    assert scripts
    for script in scripts:
        subprocess.run(("bash", "-n", script), check=True)
