"""Follows the status file, whichever process writes it, with no polling."""

import socket
from collections.abc import Callable
from pathlib import Path
from threading import Thread

from aks_node_agent.host.machine import Host
from aks_node_agent.report.status import Status, doorbell_path, read_status


def follow_status(host: Host, listener: Callable[[Status], None]) -> None:
    """Calls `listener` on a thread of its own after each change."""
    path = Path(doorbell_path(host))
    host.files.make_directory(host.settings.run_dir)
    path.unlink(missing_ok=True)
    doorbell = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    doorbell.bind(str(path))
    path.chmod(0o600)

    def listen() -> None:
        while doorbell.recv(1):
            if status := read_status(host):
                listener(status)

    Thread(target=listen, name="status", daemon=True).start()
