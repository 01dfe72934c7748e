"""`provision` as a whole process on this CPU, against a FakeMachine with an AKS image's units."""

import json
import shutil
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import astuple
from functools import partial
from pathlib import Path

from aks_node_agent.host.commands import Command, ProgramMissing
from tests.bench import waits
from tests.bench.fake_node import fake_node, scratch
from tests.bench.figures import Figure, alternate, column
from tests.bench.mig import simulator
from tests.rig.archives import tar
from tests.rig.imds import Imds
from tests.rig.payloads import DEMO
from tests.rig.support import CHECKOUT, RigError, run
from tests.support import aks_image
from tests.support.nvidia import plug_gpus

RELEASE = "aef674b"
_AGENT = Path(__file__).with_name("agent_process.py")


def instant(rounds=15):
    with scratch() as directory:
        run("git", "archive", f"--output={directory}/a.tar", RELEASE, "agent", cwd=CHECKOUT)
        run("tar", "-xf", directory / "a.tar", "-C", directory)
        sources = CHECKOUT / "agent", directory / "agent"
        run(sys.executable, "-m", "compileall", "-q", *sources)
        ours, released = alternate(rounds, *(partial(_at_once, source) for source in sources))
    for name, key, at_most in (
        (f"To kubelet's start, beside the release `{RELEASE}`", "kubelet", 0.6),
        ("To the result", "verdict", 0.4),
        ("To the first phase: imports, IMDS and validation", "phases", None),
    ):
        yield Figure(name, "s", column(ours, key), column(released, key), at_most)


def with_waits(rounds=3):
    seconds = waits.UNIT_SECONDS
    to_fabric = seconds[waits.LOCALDNS] + waits.DRIVER + seconds[waits.FABRIC]
    chain = max(waits.DOWNLOAD, seconds[waits.BOOTSTRAP])
    gpus, plain = alternate(rounds, partial(_slowly, gpus=8), partial(_slowly, gpus=0))
    name = "8 GPUs, to the result, beside localdns, then the driver, then the fabric"
    yield Figure(name, "s", column(gpus, "verdict"), [to_fabric], 1.05)
    name = "No GPU, beside the download or the secure bootstrap"
    yield Figure(name, "s", column(plain, "verdict"), [chain])


def _at_once(source):
    with fake_node(on_disk=True) as node:
        return _provision(node, source, {}, time.monotonic)


def _slowly(gpus):
    with fake_node(on_disk=True) as node, scratch() as directory:
        if gpus:
            plug_gpus(node.machine, simulator(directory), count=gpus, nvswitches=4)
        slow = waits.Waits(node.machine)
        archive = tar({f"kubernetes/node/bin/{tool}": tool for tool in ("kubelet", "kubectl")})
        url = node.internet.offer("/kubernetes.tar.gz", slow.slow_download(archive))
        changes = {"kube_binary_config": {"custom_kube_binary_url": url}, **(DEMO if gpus else {})}
        return _provision(node, CHECKOUT / "agent", changes, slow.now)


def _provision(node, source, changes, now):
    """The seconds until kubelet starts, and until the process has ended with its verdict."""
    machine, kubelet_starts = node.machine, []
    aks_image.add_aks_units(machine)
    node.internet.serve("imds.test", 80, Imds("").respond)
    payload = node.payload_file({**aks_image.PAYLOAD, **changes})

    def start_kubelet():
        kubelet_starts.append(now())
        node.joinable.start_kubelet()

    machine.units["kubelet.service"].on_start = start_kubelet
    machine.units[waits.BOOTSTRAP].on_start = node.joinable.issue_certificate
    with scratch() as memory, _serving_programs(machine, str(memory / "programs")) as address:
        # As on a node, a write to /run waits for no disk.
        machine.files.path("/run").symlink_to(shutil.move(machine.files.path("/run"), memory))
        setup = {
            "source": str(source),
            "root": str(machine.files.root),
            "programs": address,
            "routes": {f"{name}:{port}": to for (name, port), to in node.internet.routes.items()},
            "imds": "http://imds.test",
            "pci": [astuple(device) for device in machine.pci_devices],
            "environment": machine.host.environment,
        }
        command = [sys.executable, "-I", _AGENT, json.dumps(setup), "provision"]
        machine.files.flush()
        began = now()
        done = subprocess.run([*command, "--provision-config", payload], capture_output=True)
        ended = now()
        if done.returncode or node.status.state != "ready" or node.status.warnings:
            raise RigError(f"{source} has not provisioned the node:\n{done.stderr.decode()}")
        phases = node.status.phases[0].started - began  # Both are on the monotonic clock.
    return {"phases": phases, "kubelet": kubelet_starts[0] - began, "verdict": ended - began}


@contextmanager
def _serving_programs(machine, address):
    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            argv, stdin = json.loads(self.rfile.readline())
            try:
                answer = astuple(machine.host.runner(Command(tuple(argv), 60, stdin=stdin)))
            except ProgramMissing:
                answer = None
            self.wfile.write(json.dumps(answer).encode())

    with socketserver.ThreadingUnixStreamServer(address, Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield address
        finally:
            server.shutdown()
