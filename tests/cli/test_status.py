import pytest

from aks_node_agent.cli import invoke
from aks_node_agent.report.status import Status, write_status
from tests.support.payloads import TOKEN


def test_a_failure_shows_its_cause_the_log_lines_and_what_to_run(agent):
    kubelet = agent.machine.units["kubelet.service"]
    kubelet.log = [
        "I0101 noise",
        *(f"E0101 {second} bad token {TOKEN}\x1b[2J" for second in (1, 2)),
        *["usage"] * 50,
    ]
    kubelet.fails_with = 'E0101 "command failed" err="unknown flag"'
    assert agent.apply().code == 34
    shown = agent.run("status").out
    assert shown.startswith("State:    failed (exit code 34), will try again\nCause:    kubelet")
    log = shown.partition("Log of kubelet.service:\n")[2].partition("\n\n")[0]
    assert log.splitlines() == ["  E0101 2 bad token <hidden>\\x1b[2J", f"  {kubelet.fails_with}"]
    assert all(words in shown for words in ("aks-node-agent doctor", "the daemon is not running"))
    agent.machine.install_unit("aks-node-agent.service", active="active")
    assert "the daemon is not running" not in agent.run("status").out


def test_a_bad_payload_points_to_validate(agent):
    assert agent.apply({"kubernetes_version": "latest"}).code == 240
    assert "aks-node-agent validate FILE" in agent.run("status").out


def test_before_the_first_start_it_says_how_to_start(agent):
    ran = agent.run("status")
    assert (ran.code, ran.out, "systemctl start aks-node-agent" in ran.err) == (4, "", True)


@pytest.mark.parametrize(
    ("status", "code", "line"),
    [
        (Status("ready"), 0, "ready"),
        (Status("observing"), 0, "observing"),
        (Status("degraded", error="slow\nto join"), 1, "degraded: slow to join"),
        (Status("failed", 50, "é" * 99), 1, "failed (exit code 50): " + "é" * 28),
        (Status("reboot-pending", 194), 1, "reboot-pending (exit code 194)"),
        (Status("reboot-pending"), 2, "reboot-pending"),
        (Status("provisioning"), 2, "provisioning"),
        (None, 2, "the agent has not run since this machine booted"),
    ],
)
def test_check_speaks_the_problem_detectors_protocol(machine, capsys, status, code, line):
    if status:
        write_status(machine.host, status)
    assert invoke(["status", "--check"], machine.host) == code
    assert (capsys.readouterr(), machine.commands) == ((f"{line}\n", ""), [])
