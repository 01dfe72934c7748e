"""Runs the real daemon on a FakeMachine: python -m tests.daemon.fake_node ROOT CERTIFICATES.

containerd's start blocks while ROOT/hold exists, and fails while ROOT/break does.
"""

import json
import socket
import sys
import tempfile
import time
from collections import deque
from dataclasses import replace
from pathlib import Path

from aks_node_agent.cli import invoke
from aks_node_agent.host.clock import Clock
from tests.support.fakes.systemd import started_by
from tests.support.guard import GUARD
from tests.support.internet import Internet
from tests.support.joinable import Joinable
from tests.support.machine import FakeMachine


class HurriedClock(Clock):
    def now(self):
        return time.monotonic() * 10

    def sleep(self, seconds):
        time.sleep(seconds / 10)


def main(root, certificates):
    machine, internet = FakeMachine(root), Internet(certificates)
    socket.getaddrinfo = internet.getaddrinfo
    joinable = Joinable(machine, internet)
    (root / "payload.json").write_text(json.dumps(joinable.payload()))
    # Or what the stand-ins remember would look like a leak.
    machine.commands = joinable.api.requests = deque(maxlen=1)
    systemctl = machine.programs["systemctl"]

    def hindered(machine, command):
        if "containerd.service" in started_by(command.argv):
            while (root / "hold").exists():
                time.sleep(0.02)
            machine.units["containerd.service"].fails_with = "broken" * (root / "break").exists()
        return systemctl(machine, command)

    machine.programs["systemctl"] = hindered
    tempfile.tempdir = str(root.parent)
    GUARD.writable, GUARD.active = [root.parent, Path("/dev/null")], True
    return invoke(["daemon"], replace(machine.host, clock=HurriedClock()))


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))
