import os
import subprocess

import pytest

from tests.rig.azure import AGENTBAKER
from tests.rig.support import CHECKOUT

LAUNCHER = "opt/azure/containers/aks-node-controller-launcher.sh"
START_SCRIPT = "opt/azure/containers/provision_start.sh"
UNIT = "etc/systemd/system/aks-node-controller.service"


@pytest.fixture
def image(tmp_path):
    for name, source in AGENTBAKER.items():
        path = tmp_path / name.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(source.read_bytes())
        path.chmod(0o744)
    return tmp_path


def shims(root, verb):
    environment = os.environ | {"DPKG_ROOT": str(root)}
    subprocess.run([CHECKOUT / "packaging/shims", verb], env=environment, check=True)


def contents(root):
    return {
        str(path.relative_to(root)): (path.is_file() and path.read_bytes(), path.stat().st_mode)
        for path in root.rglob("*")
    }


def test_only_the_entry_points_change_and_removal_restores_them(image):
    before = contents(image)
    shims(image, "place")
    placed = contents(image)
    assert {name for name in before if placed[name] != before[name]} == {LAUNCHER, START_SCRIPT}
    inode = (image / LAUNCHER).stat().st_ino
    shims(image, "place")
    assert (contents(image), (image / LAUNCHER).stat().st_ino) == (placed, inode)
    for _ in range(2):
        shims(image, "remove")
        assert contents(image) == before


@pytest.mark.parametrize("put_back", [True, False])
def test_what_cloud_init_writes_over_a_shim_is_the_new_original(image, put_back):
    shims(image, "place")
    shim = (image / START_SCRIPT).read_text()
    (image / START_SCRIPT).write_text("#!/bin/bash\necho newer\n")
    if put_back:
        shims(image, "place")
        assert (image / START_SCRIPT).read_text() == shim
    shims(image, "remove")
    assert (image / START_SCRIPT).read_text() == "#!/bin/bash\necho newer\n"
    assert not list(image.rglob("*.upstream"))


def test_an_older_unit_that_starts_the_binary_gets_a_drop_in(image):
    (image / LAUNCHER).unlink()
    (image / UNIT).write_text("[Service]\nExecStart=/opt/controller provision --flag=x\n")
    before = contents(image)
    shims(image, "place")
    (drop_in,) = (image / f"{UNIT}.d").iterdir()
    assert drop_in.read_text().splitlines()[-2:] == [
        "ExecStart=",
        "ExecStart=/usr/bin/aks-node-agent enter launcher -- /opt/controller provision --flag=x",
    ]
    assert not (image / LAUNCHER).exists()
    shims(image, "remove")
    assert contents(image) == before


def test_an_image_without_agentbaker_gets_nothing(tmp_path):
    for verb in ("place", "remove"):
        shims(tmp_path, verb)
        assert contents(tmp_path) == {}
