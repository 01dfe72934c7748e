"""An IMDS on loopback that gives scripted answers."""

import pytest

from tests.rig.servers import Server
from tests.support.machine import with_settings


class ScriptedImds:
    """`answers` are (status, body, *headers), and the last one repeats. `host` asks this server."""

    def __init__(self, host):
        self.answers, self.requests = [(200, "")], []
        self.server = Server(self._respond)
        self.host = with_settings(host, imds_url=f"http://127.0.0.1:{self.server.port}")

    def _respond(self, request):
        self.requests.append((request.path, request.headers))
        status, body, *headers = self.answers.pop(0) if len(self.answers) > 1 else self.answers[0]
        if status is None:
            return  # The connection closes with nothing said.
        request.send_response(status)
        for header in headers:
            request.send_header(*header)
        request.end_headers()
        request.wfile.write(body.encode())


@pytest.fixture
def scripted_imds(machine):
    imds = ScriptedImds(machine.host)
    yield imds
    imds.server.stop()
