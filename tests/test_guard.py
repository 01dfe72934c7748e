"""The guard is asked for its judgement only: nothing here is really attempted."""

import os

import pytest


@pytest.mark.parametrize(
    ("event", "args"),
    [
        ("socket.connect", (None, ("192.0.2.1", 80))),
        ("socket.connect", (None, "/run/example/socket")),
        ("socket.getaddrinfo", ("example.invalid", 443)),
        ("open", ("/etc/example", "w", os.O_WRONLY)),
        ("os.rename", ("a", "/etc/example", -1, -1)),
        ("os.mkdir", ("/var/lib/example", 0o755, -1)),
        ("subprocess.Popen", ("/usr/bin/systemctl", ["systemctl", "start", "x"], None, None)),
    ],
)
def test_refuses(guard, event, args):
    assert guard.judge(event, args)


def test_allows_loopback_reading_and_the_temporary_root(guard, tmp_path):
    assert not guard.judge("socket.connect", (None, ("127.0.0.1", 80)))
    assert not guard.judge("open", ("/etc/example", "r", os.O_RDONLY))
    assert not guard.judge("open", (tmp_path / "file", "w", os.O_WRONLY))


def test_is_watching(guard, tmp_path):
    writable, guard.writable = guard.writable, [tmp_path / "inside"]
    with pytest.raises(BaseException, match="wrote to"):
        (tmp_path / "outside").touch()
    guard.writable = writable  # pytest is about to remove tmp_path
    guard.escapes.clear()
