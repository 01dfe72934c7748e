import json
import ssl

import pytest
import yaml

from aks_node_agent.config.secret import encode_base64
from aks_node_agent.phases.kubelet.azure import AZURE_JSON
from aks_node_agent.phases.kubelet.credentials import BOOTSTRAP_KUBECONFIG
from aks_node_agent.phases.kubelet.serving import SERVING_CERTIFICATE, SERVING_KEY
from tests.rig.archives import tar
from tests.support.payloads import TOKEN

SECURE = {"bootstrapping_auth_method": "BOOTSTRAPPING_AUTH_METHOD_SECURE_TLS_BOOTSTRAPPING"}
CLIENT = "aks-secure-tls-bootstrap-client"


def azure_json(joinable, **changes):
    return json.loads(joinable.files("kubelet", changes)[AZURE_JSON])


def test_a_secret_arrives_intact(joinable):
    secret = 'a"b\\c+d$e\u00e9'
    auth = {"service_principal_secret": encode_base64(secret.encode())}
    assert azure_json(joinable, auth_config=auth)["aadClientSecret"] == secret


def test_imds_fills_in_what_the_payload_leaves_out(joinable):
    found = azure_json(joinable, cluster_config={"resource_group": "stated"})
    names = ("resourceGroup", "subscriptionId", "location", "tenantId")
    assert [found[name] for name in names] == ["stated", "subscription-from-imds", "westus3", ""]


def test_a_stated_zero_or_false_is_no_silence(joinable):
    calls = {"backoff": False, "backoff_retries": 0, "backoff_mode": "v1", "backoff_jitter": 0.5}
    found = azure_json(joinable, cluster_config={"cloud_provider_config": calls})
    names = ("", "Retries", "Jitter", "Duration")
    assert [found[f"cloudProviderBackoff{name}"] for name in names] == [False, 0, 0.5, 5]
    assert "cloudProviderBackoffJitter" not in azure_json(joinable)


@pytest.mark.parametrize(
    ("location", "cloud"),
    [("chinaeast2", "China"), ("USGov Virginia", "USGovernment"), ("germanywestcentral", "Public")],
)
def test_the_cloud_follows_the_location(joinable, location, cloud):
    assert (
        azure_json(joinable, cluster_config={"location": location})["cloud"] == f"Azure{cloud}Cloud"
    )


def test_a_custom_cloud_gets_its_endpoints(joinable):
    cloud = {"custom_cloud_env_name": "AKSCustom", "custom_env_json_content": encode_base64(b"{}")}
    files = joinable.files(
        "kubelet", {"custom_cloud_config": cloud, "bootstrapping_config": SECURE}
    )
    assert json.loads(files[AZURE_JSON])["cloud"] == "AzureStackCloud"
    assert files["/etc/kubernetes/akscustom.json"] == "{}"
    for name in ("kubelet", "secure-tls-bootstrap"):
        variable = "AZURE_ENVIRONMENT_FILEPATH=/etc/kubernetes/akscustom.json\n"
        assert variable in files[f"/etc/default/{name}"]


def test_only_root_reads_a_secret(machine, joinable):
    joinable.converge(phases="kubelet")
    path = "/var/lib/kubelet/bootstrap-kubeconfig"
    assert yaml.safe_load(machine.files.text(path))["users"][0]["user"] == {"token": TOKEN}
    assert {machine.files.mode(each) for each in (path, AZURE_JSON, SERVING_KEY)} == {0o600}


def test_the_serving_key_is_rsa_only_where_the_cipher_suites_call_for_it(machine, joinable):
    def kind_with(*suites):
        flags = {"--tls-cipher-suites": ",".join(suites)} if suites else {}
        joinable.converge({"kubelet_config": {"kubelet_flags": flags}}, phases="kubelet")
        shown = machine.host.run("openssl", "pkey", "-noout", "-text", stdin=key()).stdout
        return "rsa" if "modulus" in shown else "ec"

    def key():
        return machine.files.text(SERVING_KEY)

    rsa, ecdsa = (f"TLS_ECDHE_{kind}_WITH_AES_128_GCM_SHA256" for kind in ("RSA", "ECDSA"))
    assert [kind_with(), kind_with(rsa, ecdsa), kind_with(rsa)] == ["ec", "ec", "rsa"]
    assert kind_with() == "rsa"  # A key that works is never replaced.


def test_the_serving_certificate_lasts_until_the_host_name_changes(machine, joinable):
    joinable.converge(phases="kubelet")
    assert joinable.converge(phases="kubelet") == []
    machine.put("/proc/sys/kernel/hostname", "aks-node\n")
    assert joinable.converge(phases="kubelet") == [f"make {SERVING_CERTIFICATE}"]
    ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(
        *map(machine.files.path, (SERVING_CERTIFICATE, SERVING_KEY))
    )


def test_secure_bootstrap_with_no_token_writes_no_kubeconfig(joinable):
    stated = {"tls_bootstrapping_token": None, "secure_tls_bootstrapping_get_nonce_timeout": "9s"}
    files = joinable.files("kubelet", {"bootstrapping_config": SECURE | stated})
    assert [
        path for path in files if path.startswith("/var/lib/kubelet") or "client." in path
    ] == []
    assert files["/etc/default/secure-tls-bootstrap"].split() == [
        "BOOTSTRAP_FLAGS=--aad-resource=6dae42f8-4368-4678-94ff-3960e28e3630",
        "--apiserver-fqdn=api.cluster.test",
        f"--cloud-provider-config={AZURE_JSON}",
        "--get-nonce-timeout=9s",
    ]


def test_a_missing_bootstrap_client_is_named_and_can_be_downloaded(machine, joinable, internet):
    bootstrap = SECURE | {"tls_bootstrapping_token": None}
    failure = joinable.failure({"bootstrapping_config": bootstrap}, "kubelet")
    assert (failure.code, CLIENT in failure.cause) == (220, True)
    url = internet.offer("/client.tgz", tar({CLIENT: "client"}))
    bootstrap["secure_tls_bootstrapping_custom_client_download_url"] = url
    joinable.converge({"bootstrapping_config": bootstrap}, "kubelet")
    assert machine.files.text(f"/opt/bin/{CLIENT}") == "client"


@pytest.mark.parametrize(
    ("name", "server"),
    [
        ("api.example.com:6443", "https://api.example.com:6443"),
        ("[fd00::1]:6443", "https://[fd00::1]:6443"),
        ("fd00::1", "https://[fd00::1]:443"),
    ],
)
def test_the_api_servers_name_may_have_a_port(joinable, name, server):
    changes = {"api_server_config": {"api_server_name": name}}
    assert f"server: {server}\n" in joinable.files("kubelet", changes)[BOOTSTRAP_KUBECONFIG]


def test_a_service_principals_secret_loses_the_line_break_of_echo(joinable):
    changes = {"auth_config": {"service_principal_secret": encode_base64(b"hunter2\n")}}
    assert (
        json.loads(joinable.files("kubelet", changes)[AZURE_JSON])["aadClientSecret"] == "hunter2"
    )
