"""Puts the parts together: one control plane, the mock servers, and one VM at a time."""

import json
import shutil
from contextlib import ExitStack, contextmanager

from tests.rig import azure, gpus, network, package, payloads
from tests.rig.archives import as_bytes, tar
from tests.rig.cache import CACHE, locked
from tests.rig.cluster import Cluster
from tests.rig.credentials import credentials
from tests.rig.disk_image import disk_image
from tests.rig.imds import Imds
from tests.rig.machine import Machine
from tests.rig.node import Node
from tests.rig.servers import Downloads, Proxy, Server
from tests.rig.support import progress

RUN_DIRECTORY = CACHE / "run"
"""The disks, sockets and logs of the VM that runs now, or ran last."""
ANY_SIZE = "Standard_Rig_v1"
"""A VM size that implies no GPU model or count."""


@contextmanager
def open_rig(kvm=False):
    """Build what is missing, wait for the machine's one VM to be free, and yield a Rig."""
    image, agent, stand_ins = disk_image(), package.package(), gpus.stand_ins()
    with locked("vm", "the VM"), ExitStack() as cleanup:
        shutil.rmtree(RUN_DIRECTORY, ignore_errors=True)
        RUN_DIRECTORY.mkdir(mode=0o700)
        yield Rig(cleanup, image, agent, stand_ins, kvm)


class Rig:
    def __init__(self, cleanup, image, agent, stand_ins, kvm):
        self._image, self._agent, self._stand_ins, self._kvm = image, agent, stand_ins, kvm
        self.node = None
        self.cluster = Cluster(RUN_DIRECTORY)
        cleanup.callback(self.cluster.stop)
        self.cluster.start()
        self._routes = self._serve(cleanup)
        cleanup.callback(self._power_off)

    def payload(self, changes=()):
        """An AKSNodeConfig for a kubenet node of this cluster, with `changes` merged in."""
        base = payloads.KUBENET_NODE | payloads.cluster_fields(self.cluster)
        return payloads.merged(base, dict(changes))

    def provision(self, *arguments, **options):
        """`boot`, start the agent, and wait for a final state, whichever it is."""
        node = self.boot(*arguments, **options)
        with progress("Provisioning"):
            node.start_agent()
            node.wait()
        return node

    def boot(
        self,
        payload=(),
        *,
        source="user-data",
        gpu=None,
        count=1,
        late=0,
        nvswitches=0,
        vm_size=ANY_SIZE,
        tags=(),
        files=(),
        install=True,
    ):
        """A fresh VM in place of the last one, with the agent installed and not started.

        docs/testing.md describes the options.
        """
        self._power_off()
        machine = Machine(RUN_DIRECTORY, self._image, self._routes, self._kvm)
        models = gpu.split(",") * count if gpu else []
        cards = gpus.Gpus(machine, models, nvswitches)
        self.node = node = Node(machine, self.cluster, Imds(vm_size, tags=dict(tags)), cards)
        self.downloads.clear()
        self.proxy.requests.clear()
        files = {
            "/etc/aks-node-agent/agent.toml": f'imds_url = "{network.IMDS_URL}"\n',
            package.GUEST_PATH: self._agent / "agent.deb",
            **azure.AGENTBAKER,
            **cards.files(),
            **self._deliver(payload, source),
            **dict(files),
        }
        bytecode = (self._agent / "bytecode.tar").read_bytes()

        snapshot = machine.snapshot()
        with progress("Starting the VM from its snapshot"):
            machine.restore(snapshot)
            machine.unpack([self._stand_ins, bytecode, tar(files)])
            cards.plug(len(models) - late)
        if install:
            with progress("Installing the package"):
                node.install_agent()
        self.cluster.reset()
        return node

    def _deliver(self, payload, source):
        """Put the payload where `source` says; returns the files that this takes."""
        if payload is None:
            return {}
        if not isinstance(payload, str | bytes):
            payload = json.dumps(self.payload(payload), indent=2)
        if source == "user-data":
            self.node.imds.user_data = as_bytes(payload)
            return {}
        return payloads.as_custom_data(payload) if source == "custom-data" else {source: payload}

    def _serve(self, cleanup):
        def port_of(respond, certificate=None):
            server = Server(respond, certificate)
            cleanup.callback(server.stop)
            return server.port

        self.downloads = Downloads()
        download_ports = {
            80: port_of(self.downloads.respond),
            443: port_of(self.downloads.respond, credentials() / "server.crt"),
        }

        def downloads_as(*hosts):
            return {(host, port): to for host in hosts for port, to in download_ports.items()}

        self.proxy = Proxy(
            downloads_as(*network.DOWNLOADS_NAMES, network.BEHIND_PROXY_NAME)
            | {(network.API_SERVER_NAME, 443): self.cluster.port}
        )
        return downloads_as(network.DOWNLOADS_ADDRESS) | {
            (network.API_SERVER_ADDRESS, 443): self.cluster.port,
            (network.IMDS_ADDRESS, 80): port_of(lambda request: self.node.imds.respond(request)),
            (network.PROXY_ADDRESS, network.PROXY_PORT): port_of(self.proxy.respond),
        }

    def _power_off(self):
        if self.node:
            self.node.machine.power_off()
