"""An IMDS on loopback that gives scripted answers."""

import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        answers = self.server.answers
        self.server.requests.append((self.path, self.headers))
        status, body, *headers = answers.pop(0) if len(answers) > 1 else answers[0]
        if status is None:
            return  # The connection closes with nothing said.
        self.send_response(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def scripted_imds(machine):
    """`answers` are (status, body, *headers), and the last one repeats. `host` asks this server."""
    with HTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.answers, server.requests = [(200, "")], []
        url = f"http://127.0.0.1:{server.server_port}"
        server.host = replace(machine.host, settings=replace(machine.host.settings, imds_url=url))
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()
