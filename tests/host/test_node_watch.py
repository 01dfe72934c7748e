"""The watch of the Node, against scripted answers in the API server's wire format."""

import json
import queue
from dataclasses import replace
from urllib.parse import parse_qs, urlsplit

import pytest

from aks_node_agent.host import node_watch
from aks_node_agent.host.node_watch import NodeWatch, back_off
from tests.rig.certificates import make_signed
from tests.support.internet import API_SERVER_NAME

CERTIFICATE = "/var/lib/kubelet/pki/kubelet-client-current.pem"
EXPIRED = {"type": "ERROR", "object": {"kind": "Status", "code": 410, "reason": "Expired"}}


def node(version):
    return {"metadata": {"name": "aks-node-0", "resourceVersion": version}}


def event(kind, version):
    return {"type": kind, "object": node(version)}


class Scripted:
    """Each request waits for the test to answer it."""

    def __init__(self):
        self.requests, self.answers, self.seen = queue.Queue(), queue.Queue(), queue.Queue()
        self.pauses, self.said = [], []

    def respond(self, request):
        self.requests.put(request)
        answer = self.answers.get(timeout=60)
        if isinstance(answer, dict):
            request.reply(200, json.dumps(answer))
        elif isinstance(answer, int):
            request.reply(answer)
        else:
            request.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
            for each in answer:
                line = each if isinstance(each, bytes) else json.dumps(each).encode() + b"\n"
                request.wfile.write(b"%x\r\n%s\r\n" % (len(line), line))
            request.wfile.write(b"0\r\n\r\n")

    def answer(self, answer, meanwhile=lambda: None):
        """Returns the query of the request that gets it, and the name in its certificate."""
        request = self.requests.get(timeout=60)
        query = {key: value for key, (value,) in parse_qs(urlsplit(request.path).query).items()}
        assert query["fieldSelector"] == "metadata.name=aks-node-0"
        query["user"] = request.connection.getpeercert()["subject"][0][0][1]
        meanwhile()
        self.answers.put(answer)
        return query

    def lists(self, version):
        query = self.answer({"metadata": {"resourceVersion": version}, "items": [node("1")]})
        assert ("watch" not in query, self.next_seen()) == (True, "1")

    def next_seen(self):
        found = self.seen.get(timeout=60)
        return found and found["metadata"]["resourceVersion"]


@pytest.fixture
def server(joinable, internet, monkeypatch):
    server = Scripted()
    internet.serve(API_SERVER_NAME, 443, server.respond)
    joinable.machine.put(
        "/etc/kubernetes/certs/ca.crt", (internet.certificates / "ca.crt").read_text()
    )
    joinable.issue_certificate()
    monkeypatch.setattr(node_watch, "back_off", lambda count: server.pauses.append(count) or 0)
    watch = NodeWatch(replace(joinable.machine.host, progress=server.said.append), server.seen.put)
    server.lists("10")
    yield server
    watch.stop()
    server.answers.put(500)


def test_it_goes_on_from_the_last_version_and_lists_again_only_when_that_has_expired(server):
    events = [event("MODIFIED", "11"), event("DELETED", "12"), event("BOOKMARK", "13")]
    assert server.answer(events)["resourceVersion"] == "10"
    assert [server.next_seen(), server.next_seen()] == ["11", None]
    assert server.answer([EXPIRED])["resourceVersion"] == "13"
    server.lists("20")
    assert (server.answer([])["resourceVersion"], server.said) == ("20", [])


def test_an_event_is_passed_on_while_the_watch_stays_open(server):
    def events():
        line = json.dumps(event("MODIFIED", "11")).encode() + b"\n"
        yield from (line[:9], line[9:])
        server.answers.get(timeout=60)

    assert 300 <= int(server.answer(events())["timeoutSeconds"]) <= 600
    assert server.next_seen() == "11"


@pytest.mark.parametrize("trouble", [401, 429, 503, [b"<html>\n"], [{"type": "ERROR"}]])
def test_it_backs_off_through_an_outage_and_says_so_once(server, trouble, machine):
    server.answer(trouble)
    for _ in range(2):  # An answer that is slow to fail is no sign of health.
        server.answer(503, lambda: machine.host.clock.sleep(15))
    assert [server.next_seen() for _ in range(3)] == [None] * 3
    server.lists("30")
    assert (server.pauses, len(server.said)) == ([1, 2, 3], 1)


def test_each_new_watch_has_kubelets_current_certificate(server, machine, certificates, tmp_path):
    for name in ("ca.crt", "ca.key"):
        (tmp_path / name).write_bytes((certificates / name).read_bytes())
    make_signed(tmp_path, "rotated", days=1)

    def rotation():
        pem = "".join((tmp_path / f"rotated.{kind}").read_text() for kind in ("crt", "key"))
        machine.put(CERTIFICATE, pem)
        yield event("BOOKMARK", "11")

    assert [server.answer(each)["user"] for each in (rotation(), [])] == ["client", "rotated"]


def test_the_pauses_grow_to_half_a_minute_and_differ_between_nodes():
    for failures, longest in ((1, 1), (3, 4), (6, 30), (10**6, 30)):
        pauses = {back_off(failures) for _ in range(20)}
        assert (len(pauses), min(pauses) >= longest / 2, max(pauses) <= longest) == (20, True, True)
