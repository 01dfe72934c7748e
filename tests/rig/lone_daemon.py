"""The daemon's loop on a fake machine with simulated GPUs, as a node of a real API server.

There is no VM. The node has a kubelet's credential, and this file reports in kubelet's place.
"""

import json
import shutil
import threading
from contextlib import ExitStack, closing, contextmanager, redirect_stderr
from dataclasses import replace

from aks_node_agent.daemon.loop import Daemon
from aks_node_agent.host.clock import Clock
from aks_node_agent.host.facts import Facts
from aks_node_agent.host.kubernetes import KUBECONFIG
from tests.bench.fake_node import fake_node
from tests.bench.mig import simulator
from tests.rig.certificates import make_signed
from tests.rig.cluster import Cluster, kubeconfig
from tests.rig.credentials import credentials
from tests.rig.namespace import Namespace
from tests.rig.support import wait_until
from tests.support.device_plugin import NODE, DevicePlugin
from tests.support.labelled import CONFIG, PAYLOAD, STATE
from tests.support.nvidia import plug_gpus

PATH = f"/api/v1/nodes/{NODE}"


@contextmanager
def lone_daemon(gpus, **settings):
    with ExitStack() as cleanup:
        agent = cleanup.enter_context(fake_node())
        cleanup.enter_context(
            redirect_stderr(cleanup.enter_context((agent.directory / "log").open("w")))
        )
        cluster = Cluster(agent.directory, cleanup.enter_context(closing(Namespace())), audit=True)
        cleanup.callback(cluster.stop)
        cluster.start()
        node = LoneDaemon(agent, cluster, gpus)
        node.start(settings)
        cleanup.callback(node.stop)
        yield node


class LoneDaemon:
    def __init__(self, agent, cluster, gpus):
        self.agent, self.cluster, self.nvml = agent, cluster, simulator(agent.directory)
        plug_gpus(agent.machine, self.nvml, "h100-80gb", gpus)
        self._plugin = DevicePlugin(agent, self.nvml)
        agent.apply(PAYLOAD)
        cluster.wait_until_up()
        info = {"bootID": Facts(agent.machine.host).boot_id}
        cluster.create("/api/v1/nodes", {"metadata": {"name": NODE}, "status": {"nodeInfo": info}})
        self._give_credential()
        self._report()
        start = self._plugin.start
        self._plugin.start = lambda *arguments: (start(*arguments), self._report())

    def start(self, settings):
        self.agent.configure(mig_control="label", **settings)
        self._daemon = daemon = Daemon(replace(self.agent.machine.host, clock=Clock()))
        self._stopped = False

        def loop():
            daemon.start()
            while not self._stopped:
                daemon.turn()

        self._thread = threading.Thread(target=loop, daemon=True)
        self._thread.start()
        wait_until(lambda: daemon.label.node, "the watch to begin")

    def stop(self):
        self._stopped = True
        self._daemon.fault_suspected()  # wakes it
        self._thread.join()
        self._daemon.label.close()

    def label(self, name):
        """Set the label, and return the Node's labels once the agent has answered."""
        body = {"metadata": {"labels": {CONFIG: name, STATE: None}}}
        version = self.cluster.patch(PATH, body)["metadata"]["resourceVersion"]
        for node in self.cluster.watch("/api/v1/nodes", version):
            if node["metadata"]["labels"].get(STATE) in ("success", "failed"):
                return node["metadata"]["labels"]
        return None

    def _report(self):
        self._plugin.report()
        allocatable = self.agent.api.nodes[NODE]["status"]["allocatable"]
        status = {"allocatable": allocatable, "capacity": allocatable}
        self.cluster.patch(f"{PATH}/status", {"status": status})

    def _give_credential(self):
        directory, machine = self.agent.directory / "kubelet", self.agent.machine
        shutil.copytree(credentials(), directory)
        make_signed(directory, "node", days=1, subject=f"/O=system:nodes/CN=system:node:{NODE}")
        for name in ("ca.crt", "node.crt", "node.key"):
            machine.put(f"/{name}", (directory / name).read_text())
        cluster = {"server": self.cluster.url, "certificate-authority": "/ca.crt"}
        user = {"client-certificate": "/node.crt", "client-key": "/node.key"}
        machine.put(KUBECONFIG, json.dumps(kubeconfig(cluster, user)))
