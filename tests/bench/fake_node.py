"""A FakeMachine with a cluster to join, outside pytest. Its programs take no time."""

import io
import json
import os
import socket
import tempfile
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

from aks_node_agent.cli import invoke
from tests.rig.support import RigError
from tests.support.agent import Agent
from tests.support.internet import TRUST_BUNDLES, Internet, make_certificates
from tests.support.joinable import Joinable
from tests.support.machine import FakeMachine

_MEMORY = Path("/dev/shm")


@contextmanager
def scratch(*, on_disk=False):
    """In memory where it can be: the simulator syncs its state at every call."""
    in_memory = not on_disk and _MEMORY.is_dir() and not os.statvfs(_MEMORY).f_flag & os.ST_NOEXEC
    with tempfile.TemporaryDirectory(dir=_MEMORY if in_memory else None) as directory:
        yield Path(directory)


class FakeNode(Agent):
    def __init__(self, directory, internet):
        super().__init__(Joinable(FakeMachine(directory / "root"), internet), capsys=None)
        self.directory, self.internet = directory, internet
        for bundle in TRUST_BUNDLES:
            self.machine.put(bundle, (internet.certificates / "ca.crt").read_text())

    def run(self, *arguments):
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as said:
            code = invoke([*map(str, arguments)], self.machine.host)
        if code:
            raise RigError(
                f"{json.dumps(arguments, default=str)} exited {code}:\n{said.getvalue()}"
            )


@contextmanager
def fake_node(*, on_disk=False):
    with scratch(on_disk=on_disk) as directory, ExitStack() as cleanup:
        internet = Internet(make_certificates(directory))
        cleanup.callback(lambda: [server.stop() for server in internet.servers])
        cleanup.enter_context(patch.object(socket, "getaddrinfo", internet.getaddrinfo))
        yield FakeNode(directory, internet)
