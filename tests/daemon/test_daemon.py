"""The real daemon process, on a real private bus, with busctl and gdbus as its clients."""

import contextlib
import json
import os
import subprocess

import pytest

from tests.support.bus import NAME, PATH
from tests.support.paths import COMPLETE
from tests.support.waiting import eventually

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root may call Apply")


@contextlib.contextmanager
def monitoring(bus, path):
    """Yields a function that gives the arguments of each signal of a name seen so far."""

    def signals(member):
        messages = (json.loads(line) for line in path.read_text().split("\n")[:-1])
        return [each["payload"]["data"] for each in messages if each.get("member") == member]

    command = ["busctl", f"--address={bus.address}", "--json=short", "monitor"]
    with path.open("w") as out, subprocess.Popen(command, stdout=out) as monitor:
        try:
            eventually(lambda: bus.get("State") and signals("Get"))
            yield signals
        finally:
            monitor.terminate()


def test_the_bus_follows_a_run_and_answers_while_a_phase_is_blocked(daemon, bus, tmp_path):
    bus.start()
    daemon.path("hold").touch()
    daemon.start()
    eventually(lambda: bus.get("State") == "waiting-for-payload")
    with monitoring(bus, tmp_path / "signals") as signals:
        daemon.deliver()
        eventually(lambda: ["containerd", "running"] in [it[:2] for it in bus.get("Phases")])
        assert bus.get("State") == "provisioning"
        eventually(lambda: any("start containerd.service" in it for it in daemon.notifications))
        daemon.path("hold").unlink()
        eventually(lambda: "ready" in str(signals("PropertiesChanged")))
        ended = [(name, state) for name, state, _ in signals("PhaseChanged") if state != "running"]
    assert ended == [(name, state) for name, state, *_ in bus.get("Phases")]
    assert (len(ended), bus.get("ExitCode"), bus.get("Error"), bus.get("Gpus")) == (8, 0, "", [])
    (status,) = json.loads(bus.busctl("call", NAME, PATH, NAME, "GetStatus").stdout)["data"]
    assert json.loads(status)["state"] == "ready"
    members = bus.busctl("introspect", NAME, PATH, NAME).stdout
    assert all(f".{name} " in members for name in ("Apply", "Gpus", "PhaseChanged"))


def test_it_provisions_with_no_bus_and_outlives_one(daemon, bus):
    daemon.start()
    daemon.deliver()
    daemon.reaches("ready")
    for _ in range(2):
        bus.start()
        eventually(lambda: bus.get("State") == "ready")
        bus.stop()
    assert daemon.stop() == 0


def test_it_provisions_without_pygobject_and_retries_a_transient_failure(daemon, tmp_path):
    (tmp_path / "gi.py").write_text("raise ImportError")
    daemon.environment["PYTHONPATH"] = str(tmp_path)
    daemon.path("break").touch()
    daemon.start()
    daemon.deliver()
    assert daemon.reaches("failed")["will_retry"]
    daemon.path("break").unlink()
    assert daemon.reaches("ready")["exit_code"] == 0


def test_sigterm_leaves_no_verdict_and_keeps_the_candidate(daemon):
    daemon.path("hold").touch()
    daemon.start()
    daemon.deliver()
    eventually(lambda: any("start containerd.service" in it for it in daemon.notifications))
    assert daemon.stop() == 0
    assert not daemon.path(COMPLETE).exists()
    assert daemon.path("/var/lib/aks-node-agent/candidate.json").exists()


@needs_root
def test_apply_returns_at_once_and_ends_with_a_signal(daemon, bus, tmp_path):
    def apply(payload):
        options = ("2", "when_busy", "s", "wait", "timeout", "u", "60")
        return bus.busctl(
            "call", NAME, PATH, NAME, "Apply", "sa{sv}", json.dumps(payload), *options
        )

    bus.start()
    daemon.path("hold").touch()
    daemon.start()
    with monitoring(bus, tmp_path / "signals") as signals:
        for options in ("{'force': <1>}", "{'when_busy': <'kill'>}"):
            assert f"{NAME}.Error.InvalidArgs" in bus.gdbus("Apply", "''", options).stderr
        assert json.loads(apply(daemon.payload).stdout)["data"] == [1]
        assert f"{NAME}.Error.Busy" in bus.gdbus("Apply", "''", "{}").stderr
        daemon.path("hold").unlink()
        assert eventually(lambda: signals("ApplyFinished")) == [[1, 0, ""]]
        apply({**daemon.payload, "kubernetes_version": "latest"})
        job, code, error = eventually(lambda: signals("ApplyFinished")[1:])[0]
    assert (job, code, "kubernetes_version" in error) == (2, 240, True)
    assert (bus.get("State"), bus.get("LastJob")) == ("ready", [2, True, 240, error])
    config = "version: v1\nmig-configs: {night: [{devices: all}]}"
    options = ("2", "mig_layout", "s", "night", "mig_config", "s", config)
    bus.busctl("call", NAME, PATH, NAME, "Apply", "sa{sv}", "", *options)
    eventually(lambda: bus.get("LastJob")[:2] == [3, True])
    assert "mig_config: mig-configs.night[0].mig-enabled" in bus.get("LastJob")[3]
