import contextlib
import json
import os
import socket
import subprocess
import sys
import threading

import pytest

from tests.support.payloads import CONFIG_FILE
from tests.support.waiting import eventually


class DaemonProcess:
    """The daemon in a process of its own, with the test standing in for systemd's notify socket."""

    def __init__(self, directory, certificates, bus):
        self.root = directory / "r"
        self.root.mkdir()
        self._arguments = ["-m", "tests.daemon.fake_node", self.root, certificates]
        self._notify = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._notify.bind(str(directory / "notify"))
        self._notify.settimeout(60)
        self.environment = {
            "NOTIFY_SOCKET": str(directory / "notify"),
            "DBUS_SYSTEM_BUS_ADDRESS": bus.address,
        }
        self.notifications = []
        self.process = None

    def start(self):
        environment = {**os.environ, **self.environment}
        self.process = subprocess.Popen([sys.executable, *self._arguments], env=environment)
        self.notifications.clear()
        threading.Thread(target=self._listen, daemon=True).start()
        eventually(lambda: "READY=1" in self.notifications)

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)

    def path(self, name):
        return self.root / name.lstrip("/")

    @property
    def payload(self):
        return json.loads(self.path("payload.json").read_text())

    def deliver(self):
        self.path(CONFIG_FILE).parent.mkdir(parents=True, exist_ok=True)
        self.path(CONFIG_FILE).write_text(json.dumps(self.payload))

    def reaches(self, state):
        def reached():
            status = json.loads(self.path("/run/aks-node-agent/status.json").read_text())
            return status["state"] == state and status

        return eventually(reached)

    def _listen(self):
        with contextlib.suppress(OSError):
            while message := self._notify.recv(65536):
                self.notifications += message.decode().splitlines()


@pytest.fixture
def daemon(tmp_path_factory, certificates, bus, monkeypatch, request):
    monkeypatch.chdir(request.config.rootpath)
    daemon = DaemonProcess(tmp_path_factory.mktemp("d"), certificates, bus)
    yield daemon
    if daemon.process:
        daemon.process.kill()
        daemon.process.wait()
