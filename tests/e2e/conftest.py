import os
from contextlib import ExitStack

import pytest
import yaml

from tests.rig import network
from tests.rig.rig import open_rig
from tests.rig.support import CHECKOUT, run
from tests.support.payloads import b64

RIG = pytest.StashKey()


@pytest.fixture(scope="session")
def rig(request):
    """Boots VMs, one at a time: each `boot` or `provision` ends the one before."""
    capture = request.config.pluginmanager.getplugin("capturemanager")
    with ExitStack() as stack:
        with capture.global_and_fixture_disabled():  # So that a long build or queue is seen.
            request.config.stash[RIG] = stack.enter_context(open_rig())
        yield request.config.stash[RIG]


@pytest.fixture(scope="session")
def dist(tmp_path_factory):
    """A directory with everything that scripts/build makes."""
    directory = tmp_path_factory.mktemp("dist")
    run(CHECKOUT / "scripts/build", "--out", directory)
    return directory


@pytest.fixture(scope="session")
def pip_install(tmp_path_factory):
    """Installs a wheel or a URL into a new virtual environment, with no compiler at hand."""

    def install(source):
        environment = tmp_path_factory.mktemp("venv")
        run("/usr/bin/python3", "-m", "venv", environment)
        pip = [environment / "bin/pip", "install", "--only-binary=:all:", source]
        run(*pip, cwd=environment, env=os.environ | {"CC": "false"})
        return environment

    return install


@pytest.fixture
def published(rig):
    """What kubeadm would add to the rig's cluster. The admin's own address is on loopback."""
    cluster = rig.cluster
    cluster.reset()
    entry = {
        "server": f"https://{network.API_SERVER_NAME}",
        "certificate-authority-data": b64(cluster.ca_pem),
    }
    zones = f"{network.CLUSTER_DOMAIN} in-addr.arpa ip6.arpa"
    objects = {
        "kube-public/configmaps/cluster-info": {
            "data": {"kubeconfig": yaml.safe_dump({"clusters": [{"cluster": entry, "name": ""}]})}
        },
        "kube-system/configmaps/coredns": {
            "data": {"Corefile": f".:53 {{\n    kubernetes {zones}\n}}\n"}
        },
        "kube-system/services/kube-dns": {
            "spec": {"clusterIP": network.DNS_ADDRESS, "ports": [{"port": 53, "protocol": "UDP"}]}
        },
    }
    for path, body in objects.items():
        collection, _, name = path.rpartition("/")
        metadata = {"name": name, "labels": {"k8s-app": "kube-dns"}}
        cluster.create(f"/api/v1/namespaces/{collection}", {"metadata": metadata, **body})
    yield
    for path in objects:
        cluster.request("DELETE", f"/api/v1/namespaces/{path}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    rig = item.config.stash.get(RIG, None)
    if report.failed and rig and rig.node:
        report.sections.append(("The VM's logs", rig.node.logs()))
    return report
