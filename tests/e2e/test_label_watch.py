"""The daemon's watch against a real API server, with a node's credential. No VM boots."""

import time

import pytest

from tests.rig.lone_daemon import lone_daemon
from tests.support.labelled import STATE


@pytest.fixture(scope="module")
def node():
    with lone_daemon(gpus=1, health_interval=1) as node:
        yield node


def test_an_idle_node_costs_one_watch_and_nothing_else(node):
    assert node.label("7g")[STATE] == "success"
    time.sleep(3)
    before = node.cluster.requests_of_nodes()
    for beat in range(8):
        status = {"status": {"nodeInfo": {"osImage": str(beat)}}}
        node.cluster.patch("/api/v1/nodes/aks-node-0/status", status)
        time.sleep(1)
    assert (node.cluster.requests_of_nodes(), before.count("watch nodes")) == (before, 1)
    assert node.agent.status.state == "ready"


def test_a_label_that_is_set_right_after_an_outage_is_followed(node):
    node.cluster.restart_api_server(down_for=5)
    assert (node.label("2x3g")[STATE], node.nvml.layouts()) == ("success", [["3g.40gb"] * 2])
