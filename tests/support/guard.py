"""Fails a test that connects off loopback, writes outside the temporary directory, or runs a
command that changes the system. It watches Python's audit events, so nothing is patched."""

import ipaddress
import os
import sys
import tempfile
from pathlib import Path

import pytest

SYSTEM_CHANGING = {
    *("systemctl", "shutdown", "reboot", "udevadm", "hostnamectl", "netplan", "networkctl"),
    *("sysctl", "modprobe", "mount", "umount", "swapon", "swapoff", "mkswap", "ldconfig"),
    *("iptables", "ip6tables", "ebtables", "nft", "ip", "chage", "passwd", "realm", "ctr"),
    *("apt", "apt-get", "dpkg", "dnf", "rpm", "update-ca-certificates", "update-ca-trust"),
}
READ_ONLY = {("ldconfig", "-p")}
# Audit event: the position of the path that it changes.
WRITES = {
    **dict.fromkeys(("os.mkdir", "os.remove", "os.rmdir", "os.chmod", "os.chown"), 0),
    **dict.fromkeys(("os.rename", "os.link", "os.symlink"), 1),
}
TOOL_CACHES = {"__pycache__", ".hypothesis", ".pytest_cache"}


class Escape(BaseException):
    """Not an Exception, so that no handler in the product can swallow it."""


class Guard:
    def __init__(self):
        self.active = False
        self.escapes = []
        self.writable = []

    def __call__(self, event, args):
        if self.active and (offence := self.judge(event, args)):
            self.escapes.append(offence)
            raise Escape(offence)

    def judge(self, event, args):
        if event in ("socket.connect", "socket.sendto", "socket.bind"):
            return self._address(args[1])
        if event == "socket.getaddrinfo":
            return self._address((args[0],)) if args[0] else None
        if event == "subprocess.Popen":
            argv = (Path(os.fsdecode(args[0])).name, *map(str, args[1][1:]))
            return argv[0] in SYSTEM_CHANGING and argv not in READ_ONLY and f"ran {argv[0]}"
        if event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR):
            return self._path(args[0])
        if event in WRITES and args[-1] in (None, -1):  # else relative to a directory descriptor
            return self._path(args[WRITES[event]])
        return None

    def _address(self, address):
        if isinstance(address, str | bytes):
            name = os.fsdecode(address)
            return None if name.startswith("\0") else self._path(name)
        host = address[0]
        if not isinstance(host, str) or host == "localhost":  # netlink has numbers
            return None
        try:
            return None if ipaddress.ip_address(host).is_loopback else f"reached for {host}"
        except ValueError:
            return f"looked up {host}"

    def _path(self, name):
        if isinstance(name, int):
            return None
        given = Path(os.fsdecode(name))
        path = given.parent.resolve() / given.name
        if TOOL_CACHES & set(path.parts) or any(map(path.is_relative_to, self.writable)):
            return None
        return f"wrote to {path}"


GUARD = Guard()
sys.addaudithook(GUARD)


@pytest.fixture(autouse=True)
def guard(request, tmp_path_factory, monkeypatch):
    temporary_root = tmp_path_factory.getbasetemp()
    GUARD.writable = [temporary_root, Path(os.devnull)]
    GUARD.escapes.clear()
    GUARD.active = request.path.parent.name != "e2e"
    if GUARD.active:
        monkeypatch.setattr(tempfile, "tempdir", str(temporary_root))
    yield GUARD
    GUARD.active = False
    assert not GUARD.escapes  # one raised on another thread would not have failed the test
