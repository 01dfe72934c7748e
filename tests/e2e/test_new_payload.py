"""A node joins with nothing but what `new-payload` prints, and with each example."""

import json

import pytest
import yaml

from tests.rig import network
from tests.rig.how_to import on_workstation
from tests.rig.network import CLUSTER_DOMAIN, DNS_ADDRESS
from tests.support.payloads import CA, EXAMPLES, TOKEN, b64

EXAMPLE_SERVER = "example-0a1b2c3d.hcp.westus3.azmk8s.io"


def resolver_of_a_pod(node):
    node.wait_until_ready()
    node.run_pod()
    return node.ssh("cat /var/lib/containerd/io.containerd.grpc.v1.cri/sandboxes/*/resolv.conf")


def test_a_node_joins_with_the_output_alone(rig, published, tmp_path):
    made = on_workstation("aks-node-agent new-payload --create-token --ttl 2h", tmp_path)
    assert (made.returncode, "warning" in made.stderr) == (0, False), made.stderr

    node = rig.provision(made.stdout, source="custom-data")

    assert node.status()["state"] == "ready"
    token = yaml.safe_load(made.stdout)["bootstrapping_config"]["tls_bootstrapping_token"]
    requests = json.loads(node.kubectl("get", "certificatesigningrequests", "-o=json"))["items"]
    assert f"system:bootstrap:{token[:6]}" in [each["spec"]["username"] for each in requests]
    resolver = resolver_of_a_pod(node)
    assert f"nameserver {DNS_ADDRESS}" in resolver
    assert f"default.svc.{CLUSTER_DOMAIN}" in resolver


@pytest.mark.parametrize(
    ("example", "hardware"),
    [
        ("minimal.yaml", {}),
        ("node.json", {}),
        ("mig.json", {"gpu": "h100-80gb", "count": 8, "nvswitches": 4}),
        ("variables.env", {"gpu": "h100-80gb"}),
    ],
)
def test_an_example_gives_a_node_that_runs_a_pod_with_dns(rig, example, hardware):
    text = (EXAMPLES / example).read_text().replace(EXAMPLE_SERVER, network.API_SERVER_NAME)
    text = text.replace(CA, b64(rig.cluster.ca_pem)).replace(TOKEN, rig.cluster.token)
    node = rig.provision(text, source="custom-data", **hardware)
    assert node.status()["state"] == "ready"
    assert "nameserver 10.0.0.10" in resolver_of_a_pod(node)
