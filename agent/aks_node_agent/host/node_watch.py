"""Follows this machine's Node through one long request to the API server, on a thread."""

import contextlib
import json
import os
import random
import socket
from collections.abc import Callable
from dataclasses import replace
from threading import Thread
from typing import Any

from aks_node_agent.config.failure import Failure, as_failure
from aks_node_agent.host.cancellation import Cancellation, Cancelled
from aks_node_agent.host.clock import Flag
from aks_node_agent.host.kubernetes import Node
from aks_node_agent.host.machine import Host

# Random, so that a pool's nodes do not all come back at once. Each return reads the credential.
_WATCH_SECONDS = (300, 600)
_MARGIN_SECONDS = 30
_LONGEST_PAUSE = 30
_STEADY_SECONDS = 10
_KEEPALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 3}
_EXPIRED = 410


def back_off(failures: int) -> float:
    """Return the pause after so many failures in a row: it doubles, and is random by half."""
    return random.uniform(0.5, 1) * min(1 << min(failures - 1, 10), _LONGEST_PAUSE)


class NodeWatch:
    """Calls `listener` with each version of the Node, and with None while it has none."""

    def __init__(self, host: Host, listener: Callable[[dict[str, Any] | None], None]) -> None:
        self._host = replace(host, cancellation=Cancellation())
        self._listener = listener
        self._version = ""
        self._failures = 0
        self._stopped = Flag()
        self._thread = Thread(target=self._run, name="node-watch", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._host.cancellation.cancel()
        self._thread.join()

    def _run(self) -> None:
        with contextlib.suppress(Cancelled):
            while not self._stopped.wait(back_off(self._failures) if self._failures else 0):
                self._failures += 1  # Even a watch that ends at once must not become a busy loop.
                try:
                    with as_failure():
                        self._watch()
                except Failure as failure:
                    self._version, self._failures = "", self._failures or 1
                    self._listener(None)
                    if self._failures == 1:
                        self._host.progress(f"the watch of the Node has ended: {failure.cause}")

    def _watch(self) -> None:
        if not (node := Node.of(self._host)):
            raise Failure("kubelet has no credential yet")
        path = f"/api/v1/nodes?fieldSelector=metadata.name%3D{node.name}"
        if not self._version:
            listed = node.server.call("GET", path)
            self._version = listed["metadata"]["resourceVersion"]
            self._listener(next(iter(listed["items"]), None))
        seconds = random.randint(*_WATCH_SECONDS)
        path += f"&watch=1&allowWatchBookmarks=true&timeoutSeconds={seconds}"
        path += f"&resourceVersion={self._version}"
        with node.server.stream(path, seconds + _MARGIN_SECONDS) as response:
            _keep_alive(response.raw.fileno())
            opened = self._host.clock.now()
            try:
                for line in filter(None, response.iter_lines(chunk_size=None)):
                    self._take(json.loads(line))
            finally:
                if self._host.clock.now() - opened >= _STEADY_SECONDS:
                    self._failures = 0

    def _take(self, event: dict[str, Any]) -> None:
        kind, found = event["type"], event["object"]
        if kind == "ERROR":
            if found.get("code") != _EXPIRED:
                raise Failure(f"the API server says: {found.get('message')}")
            self._version = ""
            return
        self._version = found["metadata"]["resourceVersion"]
        if kind != "BOOKMARK":
            self._listener(None if kind == "DELETED" else found)


def _keep_alive(descriptor: int) -> None:
    """Notice a dead connection within a minute, and keep a load balancer from dropping it."""
    with socket.socket(fileno=os.dup(descriptor)) as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
