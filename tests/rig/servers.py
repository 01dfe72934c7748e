"""HTTP servers on loopback that stand in for the internet: downloads, and a proxy."""

import select
import socket
import ssl
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from tests.rig.archives import as_bytes


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True  # or a body may wait 40 ms for the headers' acknowledgement

    def reply(self, status, body=b"", content_type="application/octet-stream"):
        body = as_bytes(body)
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def handle(self):
        with suppress(OSError):  # Clients hang up, and refuse the certificate.
            super().handle()

    def log_message(self, *_):
        pass


class Server:
    """Calls `respond(request)` for each request, in a thread of its own."""

    def __init__(self, respond, certificate=None, client_ca=None, new_socket=socket.socket):
        verbs = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "CONNECT")
        methods = {f"do_{verb}": lambda request: respond(request) for verb in verbs}
        handler = type("Handler", (Handler,), methods)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), handler, bind_and_activate=False)
        self._server.socket.close()
        self._server.socket = new_socket()
        self._server.server_bind()
        self._server.server_activate()
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, certificate.with_suffix(".key"))
            if client_ca:
                context.load_verify_locations(client_ca)
                context.verify_mode = ssl.CERT_OPTIONAL
            self._server.socket = context.wrap_socket(
                self._server.socket, server_side=True, do_handshake_on_connect=False
            )
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()


class Downloads:
    """Serves `files`: {path: bytes, or a function that is given the request to answer}."""

    def __init__(self):
        self.clear()

    def clear(self):
        self.files, self.requests = {}, []

    def respond(self, request):
        path = unquote(urlsplit(request.path).path)
        self.requests.append(path)
        content = self.files.get(path)
        if content is None:
            request.reply(404)
        elif callable(content):
            content(request)
        else:
            request.reply(200, content)


class Proxy:
    """A forward proxy that reaches only `routes`: {(host, port): port on loopback}."""

    def __init__(self, routes, new_socket=socket.socket):
        self._routes, self._new_socket = routes, new_socket
        self.requests = []
        """The (host, port) of each request."""

    def respond(self, request):
        tunnel = request.command == "CONNECT"
        url = urlsplit(f"//{request.path}" if tunnel else request.path)
        target = (url.hostname, url.port or 80)
        self.requests.append(target)
        if target not in self._routes:
            request.reply(502)
            return
        with self._new_socket() as upstream:
            upstream.connect(("127.0.0.1", self._routes[target]))
            if tunnel:
                request.send_response(200)
                request.end_headers()
            else:
                upstream.sendall(f"{request.command} {request.path} HTTP/1.0\r\n\r\n".encode())
            relay(request.connection, upstream)


def relay(one, other):
    """Copy bytes both ways until either side closes."""
    peers = {one: other, other: one}
    while True:
        for source in select.select(peers, [], [])[0]:
            if not (data := source.recv(65536)):
                return
            peers[source].sendall(data)
