"""`kubectl label` changes the partitions of a node with pods. The tests share one VM, in order."""

import pytest

from tests.rig.support import wait_until
from tests.support.labelled import BALANCED, CONFIG, OWN, PAYLOAD, STATE, WHEN_BUSY, WHOLE

BUDGET = {
    "metadata": {"name": "trainers"},
    "spec": {"minAvailable": 1, "selector": {"matchLabels": {"app": "trainer"}}},
}
BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"


@pytest.fixture(scope="module")
def node(rig):
    payload = PAYLOAD | {"kubelet_config": {"kubelet_node_labels": {CONFIG: "all-balanced"}}}
    tags = {"aks-node-agent-mig-control": "label"}
    node = rig.provision(payload, gpu="h100-80gb", count=2, tags=tags)
    node.wait_until_ready()
    yield node
    node.cluster.request("DELETE", BUDGETS)


def layouts(node):
    return sorted(sorted(each) for each in node.gpus.layouts())


def is_cordoned(node):
    return node.kubernetes_node()["spec"].get("unschedulable", False)


def run_pod_on(node, name, profile):
    node.run_pod(name, resources={"limits": {f"nvidia.com/mig-{profile}": "1"}})


def pods(node):
    return node.kubectl("get", "pods", "--output=name").split()


def test_the_pools_label_is_the_first_layout_that_the_node_offers(node):
    node.wait_for_layout("all-balanced")
    (start,) = node.gpus.device_plugin_starts()
    assert [len(gpu["instances"]) for gpu in start["gpus"]] == [4, 4]
    assert "overrides the payload's layout" in " ".join(node.wait()["warnings"])


def test_a_change_waits_for_a_pod_through_a_kill_while_cordoned(node):
    run_pod_on(node, "first", "2g.20gb")
    node.kubectl("label", "node", node.name, "--overwrite", f"{CONFIG}=7g")
    node.wait_for_reason("pod default/first")
    assert (layouts(node), is_cordoned(node)) == ([BALANCED, WHOLE], True)

    killed = node.unit("aks-node-agent", "MainPID")
    node.ssh(f"kill -KILL {killed}")
    wait_until(lambda: node.unit("aks-node-agent", "MainPID") not in (killed, "0"), "a new daemon")
    assert (node.wait("ready")["state"], is_cordoned(node)) == ("ready", True)
    node.kubectl("delete", "pod", "first")
    node.wait_for_layout("7g")
    assert (node.offered_slices(), is_cordoned(node)) == ({"7g.80gb": 2}, False)


def test_an_eviction_waits_for_the_disruption_budget(node):
    run_pod_on(node, "trainer", "7g.80gb")
    node.run_pod("bystander")
    node.kubectl("label", "pod", "trainer", "app=trainer")
    node.cluster.create(BUDGETS, BUDGET)
    node.kubectl("annotate", "node", node.name, f"{WHEN_BUSY}=evict")
    node.kubectl("label", "node", node.name, f"{CONFIG}-")
    node.wait_for_reason("The disruption budget trainers needs 1 healthy pods")
    assert (pods(node), is_cordoned(node)) == (["pod/bystander", "pod/trainer"], True)

    node.kubectl("delete", "pdb", "trainers")
    wait_until(lambda: node.labels()[STATE] == "success", "the payload's layout")
    assert (layouts(node), pods(node), is_cordoned(node)) == ([OWN, OWN], ["pod/bystander"], False)
    described = node.kubectl("describe", "node", node.name)
    assert ("MigLayoutPending" in described, "MigLayoutChanged" in described) == (True, True)


def test_a_power_cut_while_cordoned_leaves_no_cordon(node):
    run_pod_on(node, "last", "4g.40gb")
    node.kubectl("annotate", "node", node.name, f"{WHEN_BUSY}-")
    node.kubectl("label", "node", node.name, f"{CONFIG}=2x3g")
    node.wait_for_reason("pod default/last")
    node.machine.power_off()
    node.kubectl("delete", "pod", "last", "--force")
    node.machine.power_on()
    node.wait_for_layout("2x3g")
    assert (node.offered_slices(), is_cordoned(node)) == ({"3g.40gb": 4}, False)
    assert node.wait()["state"] == "ready"
