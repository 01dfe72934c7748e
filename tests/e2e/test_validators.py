"""The facts that AgentBaker's validators ask of an ordinary node. docs/campaigns.md lists them.

The tests share one VM, and the last two restart its kubelet.
"""

import json

import pytest

from tests.rig.support import wait_until
from tests.support.firewall import WIRE_SERVER_RULES, rules_in
from tests.support.payloads import b64

DEFAULTS = "/etc/default/kubelet"
CONFIG_FILE = "/etc/default/kubeletconfig.json"
PKI = "/var/lib/kubelet/pki"
REQUESTS = "/apis/certificates.k8s.io/v1/certificatesigningrequests"
SECRET = "the-principals-secret"
LABELS = {"agentpool": "nodepool2", "kubernetes.azure.com/agentpool": "nodepool2"}
FLAGS = {
    "--rotate-certificates": "true",
    "--rotate-server-certificates": "true",
    "--tls-cert-file": "/etc/kubernetes/certs/kubeletserver.crt",
    "--tls-private-key-file": "/etc/kubernetes/certs/kubeletserver.key",
    "--dynamic-config-dir": "/var/lib/kubelet",
    "--max-pods": "110",
    "--protect-kernel-defaults": "true",
    "--register-with-taints": "sku=plain:PreferNoSchedule",
}
PRINCIPAL = {"service_principal_id": "the-principal", "service_principal_secret": b64(SECRET)}


def payload(**kubelet):
    return {"auth_config": PRINCIPAL, "kubelet_config": {"kubelet_node_labels": LABELS, **kubelet}}


@pytest.fixture(scope="module")
def node(rig):
    cached = {f"/opt/bin/{tool}-1.33.5": "another version" for tool in ("kubelet", "kubectl")}
    node = rig.provision(payload(kubelet_flags=FLAGS), files=cached)
    assert node.status()["state"] == "ready"
    node.wait_until_ready()
    return node


def kubelet_log(node):
    return node.ssh("journalctl --unit kubelet --output cat")


def stated_flags(node):
    words = node.ssh(f"sed -n 's/^KUBELET_FLAGS=//p' {DEFAULTS}").split()
    return dict(word.split("=", 1) for word in words)


def test_the_images_steps_ran_with_their_variables_and_kubelet_bootstrapped(node):
    log = kubelet_log(node)
    assert "stand-in: IMDS is open" in log
    assert "stand-in: the token is accepted" in log
    assert node.unit("secure-tls-bootstrap") == "inactive"
    assert stated_flags(node)["--rotate-certificates"] == "true"
    assert node.exists("/var/lib/kubelet/kubeconfig")
    assert node.exists(f"{PKI}/kubelet-client-current.pem")


def test_the_serving_certificate_comes_from_the_cluster(node):
    flags = stated_flags(node)
    assert flags["--rotate-server-certificates"] == "true"
    assert flags.keys().isdisjoint({"--tls-cert-file", "--tls-private-key-file"})
    assert "kubernetes.azure.com/kubelet-serving-ca=cluster" in node.read(DEFAULTS)

    def requests():
        found = node.cluster.get(REQUESTS)["items"]
        return [it["metadata"]["name"] for it in found if "serving" in it["spec"]["signerName"]]

    node.kubectl("certificate", "approve", *wait_until(requests, "kubelet's request", 120))
    wait_until(lambda: node.exists(f"{PKI}/kubelet-server-current.pem"), "the certificate", 120)


def test_kubelet_feeds_the_watchdog(node):
    drop_in = node.read("/etc/systemd/system/kubelet.service.d/10-watchdog.conf")
    assert "WatchdogSec=60s" in drop_in.splitlines()
    assert "Starting systemd watchdog with interval" in kubelet_log(node)


def test_the_defaults_file_has_the_flags_in_force(node):
    flags = stated_flags(node)
    running = node.read(f"/proc/{node.unit('kubelet', 'MainPID')}/cmdline").split("\0")
    in_force = dict(word.split("=", 1) for word in running if word.startswith("--"))
    del in_force["--node-labels"]
    assert flags == in_force
    assert flags["--node-ip"] == node.address
    assert "--dynamic-config-dir" not in node.read(DEFAULTS)


def test_kubelet_has_started_once_and_no_unit_restarts_it_or_has_failed(node):
    log = kubelet_log(node).lower()
    assert ("started kubelet" in log, "stopped kubelet" in log) == (True, False)
    assert node.ssh.run(r"grep -rl 'restart\s\+kubelet' /etc/systemd/system").returncode == 1
    assert node.ssh("systemctl --failed --no-legend") == ""


def test_a_pod_runs_on_a_node_with_its_labels_and_taints(node):
    node.run_pod()
    found = node.kubernetes_node()
    assert LABELS.items() <= found["metadata"]["labels"].items()
    taints = [it for it in found["spec"]["taints"] if "node.kubernetes.io" not in it["key"]]
    assert taints == [{"key": "sku", "value": "plain", "effect": "PreferNoSchedule"}]


def test_the_only_firewall_rules_are_those_that_ebpf_host_routing_allows(node):
    assert rules_in(node, "filter") == WIRE_SERVER_RULES
    for table in ("mangle", "nat", "raw", "security"):
        assert rules_in(node, table) == []


def test_the_default_sysctls(node):
    wanted = {
        "net.core.message_burst": "80",
        "net.core.message_cost": "40",
        "net.core.somaxconn": "16384",
        "net.ipv4.neigh.default.gc_thresh1": "4096",
        "net.ipv4.neigh.default.gc_thresh2": "8192",
        "net.ipv4.neigh.default.gc_thresh3": "16384",
        "net.ipv4.tcp_max_syn_backlog": "16384",
        "net.ipv4.tcp_retries2": "8",
    }
    assert node.ssh(f"sysctl -n {' '.join(wanted)}").splitlines() == list(wanted.values())


def test_vulnerable_modules_cannot_be_loaded(node):
    settings = node.ssh("cat /etc/modprobe.d/*.conf").splitlines()
    for module in ("algif_aead", "esp4", "esp6", "rxrpc"):
        assert f"install {module} /bin/false" in settings
        assert node.ssh.run(f"modprobe {module}").returncode != 0
        assert not node.exists(f"/sys/module/{module}")


def test_no_cached_kubelet_or_kubectl_is_left_in_opt_bin(node):
    assert node.ssh("ls /opt/bin | grep ^kube").split() == ["kubectl", "kubelet"]


def test_the_logs_are_where_aks_collects_them_and_hold_no_secret(rig, node):
    names = {"cluster-provision.log", "cluster-provision-cse-output.log"}
    names |= {"cloud-init-files.paved", "vhd-install.complete"}
    assert names <= set(node.ssh("ls /var/log/azure/aks").split())
    log = node.read("/var/log/azure/aks/cluster-provision.log")
    assert "kubelet" in log
    assert [it for it in (rig.cluster.token, SECRET, b64(SECRET)) if it in log] == []


def test_azure_json_has_the_service_principal(node):
    found = json.loads(node.read("/etc/kubernetes/azure.json"))
    assert (found["aadClientId"], found["aadClientSecret"]) == ("the-principal", SECRET)


def test_kubelet_comes_back_after_a_kill_with_no_second_set_of_rules(node):
    before = node.unit("kubelet", "MainPID")
    node.ssh("systemctl kill kubelet")
    wait_until(lambda: node.unit("kubelet", "MainPID") not in ("0", before), "a new kubelet", 120)
    assert rules_in(node, "filter") == WIRE_SERVER_RULES


def test_with_a_configuration_file_the_rotation_settings_are_in_it(rig, node):
    settings = {"rotate_certificates": True, "server_tls_bootstrap": True}
    changes = payload(enable_kubelet_config_file=True, kubelet_config_file_config=settings)
    node.put("/root/payload.json", json.dumps(rig.payload(changes)))
    node.ssh("aks-node-agent apply /root/payload.json")
    text = node.read(CONFIG_FILE)
    assert '"rotateCertificates": true' in text
    assert '"serverTLSBootstrap": true' in text
    assert "kubeletserver" not in text
    assert f'FLAG: --config="{CONFIG_FILE}"' in kubelet_log(node)
