"""What scripts/build makes, judged on the host. No VM is needed, but these are slow."""

import json
import os
import re

import pytest
import tomli

from aks_node_agent import __version__
from aks_node_agent.cli import COMMANDS
from aks_node_agent.config.settings import Settings, load_settings
from tests.rig.support import CHECKOUT, RigError, run

GIT_URL = f"git+{CHECKOUT.as_uri()}"
DEBSIG_POLICY = """\
<?xml version="1.0"?>
<Policy xmlns="https://www.debian.org/debsig/1.0/">
  <Origin Name="builder" id="{key}"/>
  <Selection><Required Type="origin" File="key.gpg" id="{key}"/></Selection>
  <Verification><Required Type="origin" File="key.gpg" id="{key}"/></Verification>
</Policy>
"""


@pytest.fixture(scope="module")
def unpacked(dist, tmp_path_factory):
    root = tmp_path_factory.mktemp("deb")
    run("dpkg-deb", "--extract", *dist.glob("*.deb"), root)
    return root


def test_four_files_carry_one_version(dist):
    assert {file.name.replace(__version__, "V") for file in dist.iterdir()} == {
        "aks-node-agent_V-1_all.deb",
        "aks-node-agent-V-1.noarch.rpm",
        "aks_node_agent-V-py3-none-any.whl",
        "aks_node_agent-V.tar.gz",
    }


def test_another_build_gives_the_same_bytes(dist, tmp_path):
    # With an empty cache, so that the libraries are fetched again, to another path.
    elsewhere = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache"), "TZ": "Asia/Tokyo"}
    run(CHECKOUT / "scripts/build", "--out", tmp_path / "dist", env=elsewhere, umask=0o077)
    run("diff", "--recursive", dist, tmp_path / "dist")


def test_the_linters_find_no_error(dist):
    run(CHECKOUT / "scripts/setup", "--lint")
    run("lintian", "--allow-root", "--fail-on", "error,warning", *dist.glob("*.deb"))
    run("rpmlint", "--config", CHECKOUT / "packaging/rpm/rpmlint.toml", *dist.glob("*.rpm"))


def test_a_signed_build_verifies_with_the_builders_key_and_not_once_it_is_changed(tmp_path):
    run(CHECKOUT / "scripts/setup", "--lint")
    (home := tmp_path / "gnupg").mkdir(mode=0o700)
    out, keys = tmp_path / "dist", {"env": os.environ | {"GNUPGHOME": str(home)}}
    with pytest.raises(RigError, match="No secret key"):
        run(CHECKOUT / "scripts/build", "--out", out, "--sign", "builder", **keys)
    assert not out.exists()
    try:
        run("gpg", "--batch", "--passphrase=", "--quick-gen-key", "builder", "rsa3072", **keys)
        key = re.search(r"fpr:+(\w+)", run("gpg", "--list-keys", "--with-colons", **keys))[1]
        run(CHECKOUT / "scripts/build", "--out", out, "--sign", key, **keys)
        run("gpg", "--verify", out / "SHA256SUMS.asc", **keys)
        for name in ("keyrings", "policies"):
            (tmp_path / name / key).mkdir(parents=True)
        run("gpg", "--export", "--output", tmp_path / "keyrings" / key / "key.gpg", **keys)
        run("gpg", "--export", "--armor", "--output", tmp_path / "key.asc", **keys)
    finally:
        run("gpgconf", "--kill", "all", **keys)
    (tmp_path / "policies" / key / "agent.pol").write_text(DEBSIG_POLICY.format(key=key))
    rpmkeys = ("rpmkeys", "--dbpath", tmp_path / "rpm")
    run(*rpmkeys, "--import", tmp_path / "key.asc")
    (deb,), (rpm,) = out.glob("*.deb"), out.glob("*.rpm")
    places = [f"--{name}-dir={tmp_path / name}" for name in ("keyrings", "policies")]
    checks = [
        ("debsig-verify", *(word for place in places for word in place.split("=")), deb),
        (*rpmkeys, "--checksig", rpm),
        ("sha256sum", "--check", "SHA256SUMS"),
    ]
    verified = [run(*check, cwd=out) for check in checks]
    assert ("signatures OK" in verified[1], verified[2].count(": OK")) == (True, 4)
    run("dpkg-deb", "--extract", deb, tmp_path / "unpacked")
    for package in (deb, rpm):
        content = bytearray(package.read_bytes())
        content[len(content) // 2] ^= 1
        package.write_bytes(content)
    for check in checks:
        with pytest.raises(RigError):
            run(*check, cwd=out)


def test_the_changelog_begins_with_this_version(unpacked):
    text = run("zcat", unpacked / "usr/share/doc/aks-node-agent/NEWS.gz")
    assert re.search(r"(?m)^## (.*)", text)[1] == __version__


def test_the_bill_of_materials_lists_the_locked_libraries(unpacked):
    locked = re.findall(r"(?m)^(\S+)==(\S+)", (CHECKOUT / "requirements/bundled.txt").read_text())
    bill = json.loads((unpacked / "usr/share/doc/aks-node-agent/sbom.cdx.json").read_text())
    assert sorted((each["name"], each["version"]) for each in bill["components"]) == sorted(locked)


def test_each_licence_text_is_in_the_package(unpacked):
    notice = (unpacked / "usr/share/doc/aks-node-agent/copyright").read_text()
    entries = re.findall(r"(?m)^\S+ [\d.]+: .*\n((?:    /.*\n)*)", notice)
    assert len(entries) == len(list(unpacked.glob("usr/lib/aks-node-agent/*.dist-info")))
    for paths in entries:
        assert paths
        assert all((unpacked / path.lstrip("/")).is_file() for path in paths.split())


def test_the_settings_file_shows_every_default(unpacked, tmp_path):
    shipped = (unpacked / "etc/aks-node-agent/agent.toml").read_text()
    assert tomli.loads(shipped) == {}
    uncommented = tmp_path / "agent.toml"
    uncommented.write_text(re.sub(r"(?m)^#(?=\w)", "", shipped))
    assert tomli.loads(uncommented.read_text()).keys() == vars(Settings()).keys()
    assert load_settings({}, uncommented) == Settings()


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_pip_gives_every_command(source, dist, pip_install):
    patterns = {"wheel": "*.whl", "sdist": "*.tar.gz"}
    url = next(dist.glob(patterns[source])) if source in patterns else GIT_URL
    assert_every_command_in(pip_install(url) / "bin")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pipx_gives_every_command(source, dist, pip_install, tmp_path):
    url = next(dist.glob("*.whl")) if source == "wheel" else GIT_URL
    places = {f"PIPX_{name}": str(tmp_path / name) for name in ("HOME", "BIN_DIR", "MAN_DIR")}
    environment = os.environ | places | {"CC": "false"}
    run(pip_install("pipx") / "bin/pipx", "install", url, cwd=tmp_path, env=environment)
    assert_every_command_in(tmp_path / "BIN_DIR")


def assert_every_command_in(directory):
    agent = directory / "aks-node-agent"
    for command in COMMANDS:
        assert f"aks-node-agent {command}" in run(agent, command, "--help", cwd=directory)
    assert "3g.40gb" in run(agent, "mig", "plan", "MIG3g", "--gpu", "h100-80gb", cwd=directory)
