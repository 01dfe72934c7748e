import pytest

from aks_node_agent.config.failure import Failure
from aks_node_agent.host.kubernetes import KUBECONFIG, Node


@pytest.fixture
def trusting(machine, joinable):
    machine.put("/etc/kubernetes/certs/ca.crt", (joinable.certificates / "ca.crt").read_text())


@pytest.mark.parametrize("text", ["", "{", "[]", "current-context: x\ncontexts: []"])
def test_a_half_written_kubeconfig_is_no_credential(machine, text):
    machine.put(KUBECONFIG, text)
    assert Node.of(machine.host) is None


def test_nor_is_one_whose_certificate_is_still_to_come(machine, joinable):
    joinable.write_kubeconfig({"client-certificate": "/pki/a.pem", "client-key": "/pki/a.pem"})
    assert Node.of(machine.host) is None


@pytest.mark.usefixtures("trusting")
def test_a_credential_may_be_inside_the_kubeconfig(machine, joinable):
    certificate, key = map(joinable.base64_of, ("client.crt", "client.key"))
    joinable.write_kubeconfig({"client-certificate-data": certificate, "client-key-data": key})
    assert not Node.of(machine.host).registered()
    joinable.register()
    assert Node.of(machine.host).registered()


@pytest.mark.usefixtures("trusting")
def test_conditions_and_events_reach_the_cluster(machine, joinable):
    joinable.issue_certificate()
    node, status = Node.of(machine.host), {"conditions": [{"type": "Ours", "status": "True"}]}
    with pytest.raises(Failure, match="not registered"):
        node.patch_status(status)
    joinable.register()
    node.patch_status(status)
    node.post_event("Broken", "it broke")
    assert node.read()["status"]["conditions"] == status["conditions"]
    (event,) = joinable.api.events
    assert (event["involvedObject"]["name"], event["message"]) == ("aks-node-0", "it broke")
