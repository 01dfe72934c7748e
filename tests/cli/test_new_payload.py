"""`new-payload` with the real kubectl. The API server is a stand-in that serves a few objects."""

import json
import os
import re
from datetime import datetime, timedelta, timezone
from urllib.parse import urlsplit

import pytest
import yaml

from aks_node_agent.cli import invoke
from aks_node_agent.config.model.system import NetworkPlugin
from tests.rig.servers import Proxy, Server
from tests.support.payloads import CA, CA_PEM, b64, findings_of, parsed

RBAC = "rbac.authorization.k8s.io"
# Each kind, and whether it has namespaces.
RESOURCES = {
    "/api/v1": {"Service": True, "ConfigMap": True, "Node": False},
    "/apis/apps/v1": {"DaemonSet": True},
    f"/apis/{RBAC}/v1": {"ClusterRoleBinding": False},
}
SYSTEM = "/api/v1/namespaces/kube-system"
PUBLIC = "/api/v1/namespaces/kube-public/configmaps"
APPROVAL = "system:certificates.k8s.io:certificatesigningrequests"


def discovery():
    answers = {"/api": {"versions": ["v1"]}, "/apis": {"groups": []}}
    for path, kinds in RESOURCES.items():
        version = path.split("/", 2)[2]
        if "/" in version:
            versions = [{"groupVersion": version, "version": "v1"}]
            answers["/apis"]["groups"].append({"name": version[:-3], "versions": versions})
        resources = [
            {"name": f"{it.lower()}s", "kind": it, "namespaced": kinds[it]} for it in kinds
        ]
        answers[path] = {"groupVersion": version, "resources": resources}
    return answers


def item(kind, name, **fields):
    [path] = (path for path, kinds in RESOURCES.items() if kind in kinds)
    return {"apiVersion": path.split("/", 2)[2], "kind": kind, "metadata": {"name": name}, **fields}


def listing(*items):
    return {"apiVersion": "v1", "kind": "List", "items": list(items)}


def dns_service(name, address):
    return item("Service", name, spec={"clusterIP": address, "ports": [{"port": 53}]})


def binding(role, group):
    return item(
        "ClusterRoleBinding",
        role,
        roleRef={"name": role},
        subjects=[{"kind": "Group", "name": group}],
    )


class Cluster:
    """`answers` has the object or the HTTP status for each path."""

    def __init__(self, certificates, directory):
        self.created = []
        self.answers = discovery() | {
            "/version": {"gitVersion": "v1.34.3+k3s1"},
            f"{SYSTEM}/services": listing(
                dns_service("cache-upstream", "10.43.7.7"), dns_service("kube-dns", "10.43.0.10")
            ),
            f"{SYSTEM}/configmaps/coredns": item(
                "ConfigMap",
                "coredns",
                data={"Corefile": ".:53 {\n kubernetes in-addr.arpa corp.test. {\n}}"},
            ),
            "/apis/apps/v1/daemonsets": listing(),
            "/api/v1/nodes": listing(item("Node", "first", spec={"podCIDR": "10.42.0.0/24"})),
        }
        self.server = Server(self._respond, certificates / "server.crt")
        self.ca = certificates / "ca.crt"
        # A login plugin, which kubectl finds on the user's PATH.
        credential = {
            "apiVersion": "client.authentication.k8s.io/v1",
            "kind": "ExecCredential",
            "status": {"token": "admin"},
        }
        (directory / "log-in").write_text(f"#!/bin/sh\necho '{json.dumps(credential)}'\n")
        (directory / "log-in").chmod(0o755)
        login = {"apiVersion": credential["apiVersion"], "command": "log-in"}
        entry = {"server": f"https://127.0.0.1:{self.server.port}"}
        config = {
            "clusters": [{"name": "c", "cluster": entry | {"certificate-authority": str(self.ca)}}],
            "users": [{"name": "u", "user": {"exec": login | {"interactiveMode": "Never"}}}],
            "contexts": [{"name": "ours", "context": {"cluster": "c", "user": "u"}}],
        }
        self.kubeconfig = directory / "kubeconfig"
        self.kubeconfig.write_text(json.dumps(config))

    def publish(self, server):
        entry = {"cluster": {"server": server, "certificate-authority-data": CA}}
        text = yaml.safe_dump({"clusters": [entry]})
        self.answers[f"{PUBLIC}/cluster-info"] = item(
            "ConfigMap", "cluster-info", data={"kubeconfig": text}
        )

    def _respond(self, request):
        answer = self.answers.get(urlsplit(request.path).path, 404)
        if request.headers["Authorization"] != "Bearer admin":
            answer = 401
        elif request.command != "GET":
            request.rfile.readline()  # the length of the one chunk
            self.created.append(answer := json.loads(request.rfile.readline()))
        status, body = (answer, "") if isinstance(answer, int) else (200, json.dumps(answer))
        request.reply(status, body, "application/json")


@pytest.fixture
def cluster(certificates, tmp_path, real_kubectl, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}:{real_kubectl.parent}:{os.defpath}")
    monkeypatch.setenv("HOME", str(tmp_path))
    cluster = Cluster(certificates, tmp_path)
    yield cluster
    cluster.server.stop()


@pytest.fixture
def run(cluster, capfd):
    def run(*arguments):
        chosen = ("--kubeconfig", str(cluster.kubeconfig), "--context", "ours")
        return invoke(["new-payload", *chosen, *arguments]), *capfd.readouterr()

    return run


def test_a_kubeadm_cluster_gives_a_complete_payload_and_a_token_of_its_group(run, cluster):
    group = "system:bootstrappers:kubeadm:default-node-token"
    cluster.publish("https://10.0.0.4:6443")
    cluster.answers[f"/apis/{RBAC}/v1/clusterrolebindings"] = listing(
        binding("system:node-bootstrapper", group),
        binding(f"{APPROVAL}:nodeclient", group),
        binding("cluster-admin", "system:bootstrappers:admins"),
    )
    gpus = ("--vm-size", "Standard_ND96isr_H100_v5", "--mig-layout", "mig3g,MIG2g")
    code, out, err = run("--create-token", "--ttl", "1h30m", *gpus)

    assert (code, findings_of(out)) == (0, ())
    config, [secret] = parsed(out).config, cluster.created
    assert config.api_server_config.api_server_name == "10.0.0.4:6443"
    assert (config.kubernetes_ca_cert.encoded, config.kubernetes_version) == (CA, "1.34.3")
    assert config.cluster_config.cluster_network_config.core_dns_service_ip == "10.43.0.10"
    assert config.kubelet_config.kubelet_flags == {"--cluster-domain": "corp.test"}
    assert config.network_config.network_plugin is NetworkPlugin.KUBENET
    gpu = config.gpu_config
    assert (gpu.mig_profile_layout, gpu.mig_strategy) == (("MIG3g", "MIG2g"), "Mixed")

    data = secret["stringData"]
    token = config.bootstrapping_config.tls_bootstrapping_token.reveal()
    assert (token, data["auth-extra-groups"]) == (
        f"{data['token-id']}.{data['token-secret']}",
        group,
    )
    end = datetime.strptime(data["expiration"], "%Y-%m-%dT%H:%M:%S%z")
    assert timedelta(minutes=80) < end - datetime.now(timezone.utc) <= timedelta(minutes=90)
    assert data["token-secret"] not in err
    assert re.findall(r"--clusterrole=(.*)", err) == [
        f"{APPROVAL}:selfnodeclient --group=system:nodes"
    ]


def test_without_the_option_nothing_is_made_and_what_is_unknown_is_said(run, cluster):
    cni = {"volumes": [{"hostPath": {"path": "/etc/cni/net.d"}}]}
    cluster.answers |= {
        f"{SYSTEM}/services": 403,
        f"{PUBLIC}/kube-root-ca.crt": item(
            "ConfigMap", "kube-root-ca.crt", data={"ca.crt": CA_PEM}
        ),
        "/apis/apps/v1/daemonsets": listing(
            item("DaemonSet", "cilium", spec={"template": {"spec": cni}})
        ),
    }
    code, out, err = run("--api-server", "api.corp.test", "--json")

    assert (code, cluster.created) == (0, [])
    assert json.loads(out)["kubernetes_ca_cert"] == CA
    assert json.loads(out)["network_config"] == {"network_plugin": "NETWORK_PLUGIN_NONE"}
    assert [it.path for it in findings_of(out)] == ["bootstrapping_config.tls_bootstrapping_token"]
    assert all(it in err for it in ("Forbidden", "set core_dns_service_ip", "--create-token"))


def test_the_kubeconfigs_server_and_ca_are_used_where_a_node_can_reach_them(run, cluster):
    """The name is never resolved: kubectl reaches it through a proxy on loopback."""
    proxy = Server(Proxy({("api.rig.test", 6443): cluster.server.port}).respond)
    config = json.loads(cluster.kubeconfig.read_text())
    config["clusters"][0]["cluster"] |= {
        "server": "https://api.rig.test:6443",
        "tls-server-name": "127.0.0.1",
        "proxy-url": f"http://127.0.0.1:{proxy.port}",
    }
    cluster.kubeconfig.write_text(json.dumps(config))
    cluster.publish("https://not-this.test")
    cluster.answers["/api/v1/nodes"] = listing(item("Node", "first", spec={}))
    _, out, err = run()
    proxy.stop()

    payload = yaml.safe_load(out)
    assert payload["api_server_config"] == {"api_server_name": "api.rig.test:6443"}
    assert payload["kubernetes_ca_cert"] == b64(cluster.ca.read_text())
    assert payload["network_config"] == {"network_plugin": "NETWORK_PLUGIN_NONE"}
    assert all(it in err for it in ("add http_proxy_config", "verifies", "set network_plugin"))


def test_a_refusal_leaves_no_token_behind(run, cluster):
    code, out, err = run("--create-token")
    assert (code, out, "--api-server HOST[:PORT]" in err) == (64, "", True)
    code, out, err = run("--create-token", "--api-server", "no such host")
    assert (code, out, "api_server_name" in err) == (240, "", True)
    assert cluster.created == []


def test_a_cluster_that_refuses_the_user_gives_kubectls_own_message(run, cluster):
    cluster.answers["/version"] = 401
    code, out, err = run()
    assert (code, out, "You must be logged in" in err) == (51, "", True)


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        ("", 64, "cannot run kubectl"),
        ("--ttl 1h", 64, "needs --create-token"),
        ("--create-token --ttl 2days", 64, "Write it like 24h"),
        ("--mig-layout MIG9g", 180, "not a MIG profile"),
        ("--vm-size Standard_NC24ads_A100_v4 --mig-layout MIG7g,MIG1g", 180, "A100"),
    ],
)
def test_bad_options_are_refused_before_kubectl_is_needed(
    arguments, code, said, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert invoke(["new-payload", *arguments.split()]) == code
    assert said in capsys.readouterr().err
