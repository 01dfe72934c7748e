import json

import pytest

from aks_node_agent.cli import invoke
from tests.support.payloads import EXAMPLES, TOKEN

SYSCTLS = "etc/sysctl.d/999-sysctl-aks.conf"


def render(out, *options, payload=EXAMPLES / "node.json", system="ubuntu-24.04"):
    return invoke(["render", str(payload), "--out", str(out), "--os", system, *options])


def test_the_listing_names_every_file_with_its_mode_and_no_secret(tmp_path, capsys):
    assert render(tmp_path / "new" / "node", "--json") == 0
    printed = capsys.readouterr()
    root = tmp_path / "new" / "node"
    listed = {entry["path"]: entry.get("mode") for entry in json.loads(printed.out)["files"]}
    assert listed == {
        f"/{path.relative_to(root)}": None if path.is_symlink() else f"{path.stat().st_mode:o}"[-4:]
        for path in root.rglob("*")
        if path.is_symlink() or path.is_file()
    }
    assert listed["/var/lib/kubelet/bootstrap-kubeconfig"] == "0600"
    assert TOKEN not in printed.out + printed.err


def test_only_force_replaces_a_file_that_differs(tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    assert render(tmp_path) == render(tmp_path) == 0
    (tmp_path / SYSCTLS).write_text("edited")
    (tmp_path / "etc/containerd/config.toml").unlink()
    assert render(tmp_path) == 185
    assert f"{SYSCTLS} is already there" in capsys.readouterr().err
    assert not (tmp_path / "etc/containerd/config.toml").exists()
    assert render(tmp_path, "--force") == 0
    assert "somaxconn" in (tmp_path / SYSCTLS).read_text()
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_link_does_not_lead_files_out_of_the_directory(tmp_path):
    for name in ("out", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "out/etc").symlink_to(tmp_path / "elsewhere")
    assert render(tmp_path / "out", "--force") == 6
    assert not any((tmp_path / "elsewhere").iterdir())


def test_a_bad_payload_writes_nothing(tmp_path):
    (tmp_path / "bad.json").write_text('{"version": "v1"}')
    assert render(tmp_path / "out", payload=tmp_path / "bad.json") == 240
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("out", "system"), [("file", "ubuntu-24.04"), ("out", "windows")])
def test_a_wrong_option_is_a_usage_error(tmp_path, out, system):
    (tmp_path / "file").touch()
    assert render(tmp_path / out, system=system) == 64
