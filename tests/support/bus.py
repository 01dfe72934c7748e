"""A real dbus-daemon on a socket in the test's directory, and real clients for it."""

import json
import subprocess

import pytest

NAME = "com.microsoft.AksNodeAgent1"
PATH = "/com/microsoft/AksNodeAgent1"


class PrivateBus:
    def __init__(self, directory):
        self.address = f"unix:path={directory}/bus"
        self._process = None

    def start(self):
        self._process = subprocess.Popen(
            ["dbus-daemon", "--session", "--nofork", "--print-address", "--address", self.address],
            stdout=subprocess.PIPE,
        )
        self._process.stdout.readline()

    def stop(self):
        if self._process:
            self._process.terminate()
            self._process.communicate()
            self._process = None

    def busctl(self, *arguments):
        command = ["busctl", f"--address={self.address}", "--json=short", *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    def get(self, name):
        """A property of the agent, or None while it is not on the bus."""
        result = self.busctl("get-property", NAME, PATH, NAME, name)
        return json.loads(result.stdout)["data"] if result.returncode == 0 else None

    def gdbus(self, method, *arguments):
        command = [
            "gdbus",
            "call",
            "--address",
            self.address,
            "--dest",
            NAME,
            "--object-path",
            PATH,
        ]
        command += ["--method", f"{NAME}.{method}", *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.fixture
def bus(tmp_path_factory):
    bus = PrivateBus(tmp_path_factory.mktemp("bus"))  # a socket's path must be short
    yield bus
    bus.stop()
