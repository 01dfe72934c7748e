import json
import subprocess
from dataclasses import replace

import pytest

from aks_node_agent.config.secret import Base64, encode_base64
from aks_node_agent.host.imds import Nic
from aks_node_agent.payload.kubelet.stated import CONFIG_FILE, RETIRED_FLAGS
from aks_node_agent.phases.kubelet.serving import SERVING_CERTIFICATE, SERVING_KEY
from tests.phases.kubelet.support import COMMAND, flags_of, with_flags

SECURE = {
    "--anonymous-auth": "false",
    "--authentication-token-webhook": "true",
    "--authorization-mode": "Webhook",
    "--client-ca-file": "/etc/kubernetes/certs/ca.crt",
    "--read-only-port": "0",
    "--rotate-certificates": "true",
}
SERVING_LABEL = "kubernetes.azure.com/kubelet-serving-ca=cluster"
ROTATING = {"--rotate-server-certificates": "true", "--tls-cert-file": SERVING_CERTIFICATE}
NAMED_DNS = {"cluster_config": {"cluster_network_config": {"core_dns_service_ip": "172.20.0.10"}}}
LOCAL_DNS = {"local_dns_profile": {"enable_local_dns": True}}


def with_file(**settings):
    kubelet = {"enable_kubelet_config_file": True, "kubelet_config_file_config": settings}
    return {"kubelet_config": kubelet}


def test_silence_gets_the_secure_defaults_and_a_stated_flag_wins(joinable):
    assert flags_of(joinable).items() >= SECURE.items()
    assert (
        flags_of(joinable, with_flags({"--read-only-port": "10255"}))["--read-only-port"] == "10255"
    )


def test_no_default_flag_overrides_the_configuration_file(joinable):
    changes = with_file(read_only_port=10255, authentication={"anonymous": {"enabled": True}})
    flags = flags_of(joinable, changes)
    assert SECURE.keys() - flags.keys() == {"--read-only-port", "--anonymous-auth"}
    assert json.loads(joinable.files("kubelet", changes)[flags["--config"]]) == {
        "kind": "KubeletConfiguration",
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "readOnlyPort": 10255,
        "authentication": {"anonymous": {"enabled": True}},
    }


def test_a_carried_file_is_written_only_when_enabled_and_less_what_is_obsolete(joinable):
    settings = {"notInTheSchema": 1, "streamingConnectionIdleTimeout": "4h"}
    carried = {"kubelet_config_file": Base64(encode_base64(json.dumps(settings).encode()))}
    assert CONFIG_FILE not in joinable.files("kubelet", **carried)
    written = json.loads(joinable.files("kubelet", with_file(), **carried)[CONFIG_FILE])
    assert written.keys() == {"kind", "apiVersion", "notInTheSchema"}


def test_settings_with_the_file_turned_off_warn(joinable):
    changes = {"kubelet_config": {"kubelet_config_file_config": {"max_pods": 5}}}
    assert "has no effect" in joinable.plan("kubelet", changes).warnings[0]


def test_swap_does_not_stop_kubelet(joinable):
    swap = {"custom_linux_os_config": {"enable_swap_config": True, "swap_file_size": 100}}
    assert flags_of(joinable, swap)["--fail-swap-on"] == "false"


@pytest.mark.parametrize(("version", "kept"), [("1.33.9", True), ("1.34.0", False)])
def test_a_flag_is_dropped_from_the_version_that_lost_it(joinable, version, kept):
    changes = with_flags({"--cloud-config": "/x"}, kubernetes_version=version)
    assert ("--cloud-config" in flags_of(joinable, changes)) == kept
    assert len(joinable.plan("kubelet", changes).warnings) == (not kept)


def test_the_flag_that_agentbaker_also_drops_gets_no_warning(joinable):
    flag = "--streaming-connection-idle-timeout"
    changes = with_flags({flag: "4h"}, kubernetes_version="1.34.0")
    assert flag not in flags_of(joinable, changes)
    assert joinable.plan("kubelet", changes).warnings == ()


def test_the_real_kubelet_knows_every_flag_that_is_left(joinable, real_kubelet):
    changes = with_flags(dict.fromkeys(RETIRED_FLAGS, "x") | ROTATING)
    for payload in (changes, with_file(max_pods=5)):
        result = real_kubelet.run(*map("=".join, flags_of(joinable, payload).items()), "--help")
        assert result.returncode == 0, result.stderr
    assert "unknown flag: --cloud-config" in real_kubelet.refusal({"--cloud-config": "x"})


@pytest.mark.parametrize(
    ("given", "version", "left"),
    [
        ("KubeletCredentialProviders=true, MemoryQoS=1", "1.34.3", "MemoryQoS=true"),
        ("KubeletCredentialProviders=true", "1.36.0", None),
        ("KubeletCredentialProviders=true", "1.27.0", "KubeletCredentialProviders=true"),
        ("NoSuchGate=false", "1.34.3", None),
        ("MemoryQoS=1", "1.34.3", "MemoryQoS=1"),
    ],
)
def test_a_gate_that_kubelet_has_lost_is_dropped_with_a_warning(joinable, given, version, left):
    changes = with_flags({"--feature-gates": given}, kubernetes_version=version)
    assert flags_of(joinable, changes).get("--feature-gates") == left
    assert len(joinable.plan("kubelet", changes).warnings) == (left != given)


def test_a_lost_gate_is_dropped_from_the_file_too(joinable):
    changes = with_file(feature_gates={"KubeletCredentialProviders": True, "MemoryQoS": True})
    written = json.loads(joinable.files("kubelet", changes)[CONFIG_FILE])
    assert written["featureGates"] == {"MemoryQoS": True}


@pytest.mark.parametrize(
    ("changes", "gates"),
    [
        (with_file(cpu_cfs_quota_period="20ms"), "CustomCPUCFSQuotaPeriod=true"),
        (
            with_flags({"--cpu-cfs-quota-period": "20ms", "--feature-gates": "MemoryQoS=true"}),
            "MemoryQoS=true,CustomCPUCFSQuotaPeriod=true",
        ),
        (with_file(cpu_cfs_quota_period="0.1s"), None),
        (
            with_file(cpu_cfs_quota_period="20ms", feature_gates={"CustomCPUCFSQuotaPeriod": True}),
            None,
        ),
    ],
)
def test_a_quota_period_gets_its_gate(joinable, changes, gates):
    assert flags_of(joinable, changes).get("--feature-gates") == gates


def dns_of(joinable, changes=()):
    flags = flags_of(joinable, changes)
    return flags.get("--cluster-dns"), flags.get("--cluster-domain")


@pytest.mark.parametrize(
    ("changes", "dns"),
    [
        ({}, ("10.0.0.10", "cluster.local")),
        (NAMED_DNS, ("172.20.0.10", "cluster.local")),
        (NAMED_DNS | LOCAL_DNS, ("169.254.10.11", "cluster.local")),
        (with_flags({"--cluster-dns": "10.1.0.10"}) | LOCAL_DNS, ("10.1.0.10", "cluster.local")),
        (with_file(cluster_dns=["10.1.0.10"], cluster_domain="corp"), (None, None)),
        (with_file(cluster_dns=[""]), ("10.0.0.10", "cluster.local")),
        (with_flags({"--config-dir": "/etc/kubelet.d"}), (None, None)),
    ],
)
def test_pods_get_cluster_dns(joinable, changes, dns):
    assert dns_of(joinable, changes) == dns


def test_a_node_keeps_its_default_dns_once_it_has_joined(joinable):
    joinable.converge(with_file(cluster_dns=["10.0.0.10"], cluster_domain="cluster.local"))
    joinable.converge()
    assert (joinable.converge(), joinable.flag("--cluster-dns")) == ([], "10.0.0.10")


def test_a_node_that_joined_with_a_server_and_no_domain_is_not_restarted_for_one(machine, joinable):
    machine.put("/etc/default/kubelet", "KUBELET_FLAGS=--cluster-dns=10.0.0.10\n")
    joinable.issue_certificate()
    assert dns_of(joinable) == ("10.0.0.10", None)


def test_the_nodes_addresses_are_the_primary_nics_first(joinable):
    assert flags_of(joinable)["--node-ip"] == "10.224.0.4"
    nics = (Nic("", ("10.0.0.4",), ("fd00::4", "fd00::5")), Nic("", ("10.1.0.4",)))
    joinable.instance = replace(joinable.instance, nics=nics)
    assert flags_of(joinable)["--node-ip"] == "10.0.0.4,fd00::4"
    assert "--node-ip" not in flags_of(joinable, {"kubernetes_version": "1.28.5"})
    joinable.instance = None
    assert "--node-ip" not in flags_of(joinable)


def test_labels_from_the_flag_and_the_map_are_merged(joinable):
    changes = with_flags({"--node-labels": "b=flag,c="})
    changes["kubelet_config"]["kubelet_node_labels"] = {"a": "1", "b": "map"}
    assert flags_of(joinable, changes)["--node-labels"] == "a=1,b=map,c="


def test_with_rotation_the_cluster_signs_the_serving_certificate(joinable):
    flags = flags_of(joinable, with_flags(ROTATING))
    assert (flags["--node-labels"], "--tls-cert-file" in flags) == (SERVING_LABEL, False)
    changes = with_file(
        server_tls_bootstrap=True,
        tls_cert_file=SERVING_CERTIFICATE,
        tls_private_key_file=SERVING_KEY,
    )
    settings = json.loads(joinable.files("kubelet", changes)[CONFIG_FILE])
    assert settings.keys() == {"kind", "apiVersion", "serverTLSBootstrap"}
    keys = [step.key for step in joinable.plan("kubelet", changes).steps]
    assert "action:serving-certificate" not in keys


def test_a_tag_turns_rotation_off(joinable):
    tags = {"aks-disable-kubelet-serving-certificate-rotation": "True"}
    joinable.instance = replace(joinable.instance, tags=tags)
    flags = flags_of(joinable, with_flags(ROTATING | {"--node-labels": SERVING_LABEL}))
    assert (flags["--rotate-server-certificates"], flags["--tls-private-key-file"]) == (
        "false",
        SERVING_KEY,
    )
    assert "--node-labels" not in flags
    text = joinable.files("kubelet", with_file(server_tls_bootstrap=True))[CONFIG_FILE]
    assert json.loads(text)["serverTLSBootstrap"] is False


@pytest.mark.parametrize(("mangle", "table"), [(False, "filter"), (True, "mangle")])
def test_imds_restriction_names_its_table_and_the_node(joinable, mangle, table):
    restriction = {
        "enable_imds_restriction": True,
        "insert_imds_restriction_rule_to_mangle_table": mangle,
    }
    command = joinable.files("kubelet", {"imds_restriction_config": restriction})[COMMAND]
    assert f"prepare-kubelet.sh {table} 10.224.0.4\n" in command


def test_imds_restriction_without_an_address_fails_rather_than_stays_open(joinable):
    joinable.instance = None
    changes = {"imds_restriction_config": {"enable_imds_restriction": True}}
    assert joinable.failure(changes, "kubelet").code == 173


@pytest.mark.parametrize("images_own", [False, True])
def test_systemd_accepts_the_units(machine, joinable, images_own):
    machine.files.remove("/usr/lib/systemd/system/containerd.service")
    if images_own:
        unit = "[Service]\nExecStartPre=/gone.sh\nExecStart=/gone $FLAGS\n"
        machine.put("/etc/systemd/system/kubelet.service", unit)
    odd = {"--provider-id": 'a<5%, "$b" \\ %i;', "--kube-reserved-cgroup": "kubereserved.slice"}
    method = {"bootstrapping_auth_method": "BOOTSTRAPPING_AUTH_METHOD_SECURE_TLS_BOOTSTRAPPING"}
    changes = with_flags(odd, bootstrapping_config=method)
    for phase in ("containerd", "kubelet", "join"):
        for path, text in joinable.files(phase, changes).items():
            machine.put(path, text, 0o755 if path.endswith(".sh") else 0o644)
    for path in ("/opt/bin/kubelet", "/opt/bin/aks-secure-tls-bootstrap-client", "/sbin/iptables"):
        machine.put(path, "", 0o755)
    for target in ("sysinit", "basic"):
        machine.put(f"/usr/lib/systemd/system/{target}.target", "[Unit]\n")
    units = [f"{name}.service" for name in ("kubelet", "containerd", "ensure-no-dup")]
    verify = ("systemd-analyze", "verify", f"--root={machine.host.root}", *units)
    result = subprocess.run(verify, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")
