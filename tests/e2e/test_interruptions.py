"""Kills, power cuts, a stuck daemon and a full disk, under the real systemd and kernel."""

import json

import pytest

from tests.reliability import soak
from tests.rig.support import wait_until

AGENT = "aks-node-agent"
CANDIDATE = "/var/lib/aks-node-agent/candidate.json"
WATCHDOG = "/run/systemd/system/aks-node-agent.service.d/watchdog.conf"


@pytest.fixture(scope="module")
def reference(rig):
    return soak.undisturbed(rig, "provisioning")


@pytest.fixture(scope="module")
def node(rig, reference):
    """The undisturbed node, which is gone once a test has booted another."""
    return rig.node


def test_a_stuck_daemon_is_restarted_by_the_watchdog_and_stops_when_told(node):
    node.put(WATCHDOG, "[Service]\nWatchdogSec=10\n")
    # Reading a pipe that nobody writes holds the main thread, and leaves the others running.
    node.ssh(f"mkfifo {CANDIDATE}; systemctl daemon-reload; systemctl restart {AGENT}")
    try:
        wait_until(lambda: node.unit(AGENT, "NRestarts") != "0", "the watchdog", 90, 2)
        assert "Watchdog timeout" in node.ssh(f"journalctl --unit {AGENT} --lines 30")
        node.ssh(f"systemctl start {AGENT}; sleep 1; systemctl stop {AGENT}")
        assert node.unit(AGENT, "Result") == "success"  # after 5 s it would be `timeout`
    finally:
        node.ssh(f"rm {CANDIDATE} {WATCHDOG}; systemctl daemon-reload; systemctl restart {AGENT}")
    assert node.wait(timeout=90)["state"] == "ready"


def test_sigterm_unwinds_an_apply(node):
    apply = f"systemd-run --unit=held --remain-after-exit {AGENT} apply /root/pipe"
    # Opening the pipe returns once the agent has opened it too.
    node.ssh(f"mkfifo /root/pipe; {apply}; exec 3>/root/pipe; systemctl kill held; sleep 5")
    assert node.unit("held", "ExecMainStatus") == "143"  # 15 if the signal itself had ended it
    node.ssh("systemctl reset-failed held")


def test_kubelet_gets_over_a_key_that_a_power_cut_has_emptied(node):
    key = "/var/lib/kubelet/pki/kubelet-client-current.pem"
    node.ssh(f"systemctl stop kubelet; truncate --size 0 {key}; systemctl start kubelet")
    wait_until(lambda: node.ssh.run(f"test -s {key}").returncode == 0, "a new key", 60, 2)


def test_a_full_disk_is_named_and_the_node_recovers_when_it_is_freed(node):
    fill = "fallocate --length 1T /filler; for size in 1M 4k 1k; do"
    node.ssh.run(f"{fill} dd if=/dev/zero of=/filler.$size bs=$size count=999; sync; done")
    result = node.ssh.run(f"{AGENT} apply --json", timeout=120)
    node.ssh("rm /filler*")
    assert (result.returncode, "Traceback" in result.stderr) == (6, False), result.stderr
    assert "No space left on device" in json.loads(result.stdout)["error"]
    node.wait("ready", timeout=120)
    assert node.result()["ExitCode"] == "0"


@pytest.mark.parametrize("seed", [1, 2], ids=soak.blow_of)
def test_an_interrupted_node_ends_as_an_undisturbed_one(rig, reference, seed):
    differences = soak.disturbed(rig, reference, seed)
    assert not differences, "\n".join(differences)
