import json

import pytest

from aks_node_agent.diagnosis import image as image_checks

GPU = {"gpu_config": {"enable_nvidia": True, "enable_managed_gpu": True}}
HEADERS = "/lib/modules/6.8.0-1060-azure/build/Makefile"
PROGRAMS = "systemctl journalctl modprobe openssl iptables ctr update-ca-certificates"


@pytest.fixture
def check(agent, tmp_path):
    """Gives what is amiss in a complete image, with a payload that has no cluster in it."""
    agent.machine.install_unit("aks-node-agent.service", enablement="enabled")
    agent.machine.units["containerd.service"].active = "active"
    for path in (HEADERS, *(f"/usr/bin/{name}" for name in PROGRAMS.split())):
        agent.machine.put(path)

    def check(changes=None):
        file = tmp_path / "typical.json"
        file.write_text(
            json.dumps({"version": "v1", "kubernetes_version": "1.34.3"} | (changes or {}))
        )
        ran = agent.run("doctor", "--image", "--json", *["--payload", file] * (changes is not None))
        amiss = [it for it in ran.json["checks"] if it["verdict"] in ("failed", "warning")]
        assert ran.code == any(it["verdict"] == "failed" for it in amiss)
        return {it["name"]: "{verdict}: {detail}".format(**it) for it in amiss}

    return check


def test_a_complete_image_passes_with_no_network_and_no_change(agent, check, internet):
    tree = agent.tree(but=())
    assert check() == check({}) == check(GPU) == {}
    assert (agent.tree(but=()), agent.api.requests, internet.downloads.requests) == (tree, [], [])


def test_it_names_what_any_first_boot_would_lack(agent, check, monkeypatch):
    monkeypatch.setattr(image_checks, "find_spec", lambda name: name == "requests")
    agent.machine.units["aks-node-agent.service"].enablement = "disabled"
    for path in (HEADERS, "/usr/bin/runc", "/opt/bin/kubelet-1.34.3"):
        agent.files.remove(path)
    assert check() == {
        "unit": "failed: aks-node-agent.service is disabled",
        "programs": "failed: the image lacks python3-yaml, runc",
        "pygobject": "warning: without PyGObject there is no D-Bus interface",
        "binaries": "warning: no kubelet is cached, so a first boot would download one",
        "kernel-headers": "warning: the GPU driver cannot be built without the headers of kernel "
        "6.8.0-1060-azure",
    }


def test_it_names_what_this_payload_would_lack(agent, check):
    agent.machine.put("/lib/modules/6.8.0-1100-azure/modules.dep")
    agent.machine.nvidia.images.clear()
    agent.files.remove_tree("/opt/dcgm-exporter")
    agent.files.remove("/opt/azure/vhd-install.complete")
    found = check(GPU | {"kubernetes_version": "1.31.2"})
    assert list(found) == ["options", "binaries", "kernel-headers", "gpu-driver", "gpu-packages"]
    assert found["binaries"].startswith("failed: Kubernetes 1.31.2 is not on the image")
    assert found["kernel-headers"].endswith("6.8.0-1100-azure")
    assert "dcgm-exporter" in found["gpu-packages"]
    url = {"kube_binary_url": "https://downloads.test/node.tar.gz?sig=url-token"}
    assert check({"kubernetes_version": "1.31.2", "kube_binary_config": url, "is_vhd": False}) == {
        "binaries": "warning: a first boot would download node.tar.gz from downloads.test"
    }


def test_it_names_the_state_that_a_run_left(agent, check):
    agent.apply()
    left = check()["state"]
    assert all(name in left for name in ("accepted.json", "provision.complete", "kubeconfig"))
    assert agent.run("reset", "--force").code == 0
    assert "state" not in check()


def test_a_wrong_value_in_the_payload_is_refused(agent):
    ran = agent.run(
        "doctor", "--image", "--payload", agent.payload_file({"kubernetes_version": "x"})
    )
    assert (ran.code, ran.out, "kubernetes_version" in ran.err) == (240, "", True)
