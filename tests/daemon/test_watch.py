"""`status --watch` as a process of its own, beside the real daemon."""

import contextlib
import json
import os
import signal
import subprocess
import sys

from tests.support.waiting import eventually


@contextlib.contextmanager
def watching(daemon, path, *options):
    """Yields a function that gives what has been printed so far."""
    directory = {"AKS_NODE_AGENT_RUN_DIR": str(daemon.path("/run/aks-node-agent"))}
    environment = {**os.environ, **daemon.environment, **directory}
    command = [sys.executable, "-m", "aks_node_agent", "status", "--watch", *options]
    with (
        path.open("w") as out,
        subprocess.Popen(command, stdout=out, stderr=out, env=environment) as watcher,
    ):
        try:
            yield path.read_text
        finally:
            watcher.send_signal(signal.SIGINT)
    assert watcher.returncode == 130


def test_watch_follows_the_signals_of_a_run(daemon, bus, tmp_path):
    bus.start()
    daemon.path("hold").touch()
    daemon.start()
    with watching(daemon, tmp_path / "out") as printed:
        eventually(lambda: "following the daemon's signals" in printed())
        daemon.deliver()
        eventually(lambda: "containerd      running" in printed())
        daemon.path("hold").unlink()
        eventually(lambda: "State:    ready" in printed())
        run = printed().rpartition("State:    provisioning")[2]
        done = [line.split()[0] for line in run.splitlines() if " done " in line]
        assert done == ["os", "containerd", "kubelet", "join"]
        daemon.stop()
        eventually(lambda: printed().endswith("not on the bus; reading the status every second\n"))


def test_with_no_bus_watch_reads_the_file(daemon, tmp_path):
    daemon.start()
    with watching(daemon, tmp_path / "out", "--json") as printed:
        eventually(lambda: "the system bus does not answer" in printed())
        daemon.deliver()
        eventually(lambda: '{"state": "ready"' in printed())
    assert json.loads(printed().strip().splitlines()[-1])["state"] == "ready"
