"""A cluster that a FakeMachine can join, and a stand-in for its kubelet."""

import json
import re
from dataclasses import replace

import pytest
import yaml

from aks_node_agent.config.failure import Failure
from aks_node_agent.config.model.views import proxy_variables
from aks_node_agent.config.secret import encode_base64
from aks_node_agent.engine.converge import Engine
from aks_node_agent.engine.events import Warned
from aks_node_agent.engine.files import File
from aks_node_agent.engine.ledger import undo
from aks_node_agent.host.facts import Facts
from aks_node_agent.host.files import as_bytes
from aks_node_agent.host.imds import InstanceMetadata, Nic
from aks_node_agent.payload.raw import RawPayload
from aks_node_agent.payload.reader import read
from aks_node_agent.phases import containerd, join, kubelet
from aks_node_agent.phases.order import Phase
from tests.rig.payloads import merged
from tests.support.api_server import ApiServer
from tests.support.fakes.containerd import KUBERNETES_VERSION
from tests.support.internet import API_SERVER_NAME
from tests.support.payloads import TOKEN

INSTANCE = InstanceMetadata(
    location="westus3",
    subscription_id="subscription-from-imds",
    resource_group="group-from-imds",
    nics=(Nic("00:0d:3a:00:00:01", ("10.224.0.4", "10.224.0.5")),),
)
BOOTSTRAP_KUBECONFIG = "/var/lib/kubelet/bootstrap-kubeconfig"
_NODE_PHASES = {"containerd": containerd.steps, "kubelet": kubelet.steps, "join": join.steps}


class Joinable:
    """When the machine's kubelet.service starts, it gets a certificate and registers."""

    def __init__(self, machine, internet):
        self.machine = machine
        self.certificates = internet.certificates
        self.api = ApiServer()
        self.instance = INSTANCE
        self.first_provisioning = False
        internet.serve(API_SERVER_NAME, 443, self.api.respond)
        machine.units["kubelet.service"].on_start = self.start_kubelet

    def payload(self, changes=()):
        """An AKSNodeConfig with `changes` merged in at every depth. None removes a key."""
        base = {
            "version": "v1",
            "kubernetes_version": KUBERNETES_VERSION,
            "kubernetes_ca_cert": self.base64_of("ca.crt"),
            "api_server_config": {"api_server_name": API_SERVER_NAME},
            "bootstrapping_config": {"tls_bootstrapping_token": TOKEN},
            "network_config": {"network_plugin": "NETWORK_PLUGIN_KUBENET"},
        }
        return merged(base, dict(changes))

    def document(self, changes=()):
        return RawPayload("the test", json.dumps(self.payload(changes)).encode())

    def config(self, changes=(), **carried):
        config = read(self.document(changes)).config
        return replace(config, carried=replace(config.carried, **carried))

    def base64_of(self, name):
        return encode_base64((self.certificates / name).read_bytes())

    def converge(self, changes=(), phases="containerd kubelet join", **carried):
        """Runs these phases alone. Returns the summaries of what they changed."""
        config, machine = self.config(changes, **carried), self.machine
        host = replace(machine.host, environment=proxy_variables(config))
        machine.events.clear()
        self.engine = engine = Engine(
            host, machine.events.append, undo, first_provisioning=self.first_provisioning
        )
        for name in phases.split():
            plan = Phase(name, _NODE_PHASES[name]).plan(config, Facts(host, self.instance))
            engine.converge(name, lambda plan=plan: plan)
        engine.commit()
        return [event.change for event in machine.events if getattr(event, "change", "")]

    def plan(self, phase, changes=(), **carried):
        facts = Facts(self.machine.host, self.instance)
        return Phase(phase, _NODE_PHASES[phase]).plan(self.config(changes, **carried), facts)

    def files(self, phase, changes=(), **carried):
        """The text of each file that the phase wants, with nothing written."""
        steps = self.plan(phase, changes, **carried).steps
        return {it.path: as_bytes(it.content).decode() for it in steps if isinstance(it, File)}

    def failure(self, *arguments, **options):
        """That of a `converge` which has to fail."""
        with pytest.raises(Failure) as raised:
            self.converge(*arguments, **options)
        return raised.value

    @property
    def warnings(self):
        return [event.text for event in self.machine.events if isinstance(event, Warned)]

    def hurry(self):
        """Fewer tries fit into each wait."""
        clock = self.machine.host.clock
        sleep = clock.sleep
        clock.sleep = lambda _: sleep(20)

    def start_kubelet(self):
        self.issue_certificate()
        self.finish_starting()
        self.register()

    def issue_certificate(self):
        files = self.machine.files
        if not files.exists("/var/lib/kubelet/kubeconfig"):
            pem = "/var/lib/kubelet/pki/kubelet-client-current.pem"
            parts = (
                (self.certificates / name).read_text() for name in ("client.crt", "client.key")
            )
            self.machine.put(pem, "".join(parts), 0o600)
            self.write_kubeconfig({"client-certificate": pem, "client-key": pem})

    def write_kubeconfig(self, user):
        named = re.search(r"server: (\S+)", self.machine.files.text(BOOTSTRAP_KUBECONFIG))
        server = named[1] if named else f"https://{API_SERVER_NAME}:443"
        cluster = {"server": server, "certificate-authority": "/etc/kubernetes/certs/ca.crt"}
        kubeconfig = {
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": user}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "x",
        }
        self.machine.put("/var/lib/kubelet/kubeconfig", yaml.safe_dump(kubeconfig), 0o600)

    def flag(self, name):
        """Its value at kubelet's last start."""
        command = "".join(self.machine.units["kubelet.service"].started_with.values())
        found = re.search(rf'{name}=([^\s"]*)', command)
        return found[1] if found else ""

    def finish_starting(self):
        self.machine.put("/var/lib/kubelet/device-plugins/kubelet.sock")

    def register(self, name=None, boot_id=None):
        facts = Facts(self.machine.host)
        # kubelet gives labels and taints only to a Node that it creates.
        labels = dict(pair.split("=") for pair in self.flag("--node-labels").split(",") if pair)
        taints = re.findall(r"([^,=:]+)=?([^,:]*):(\w+)", self.flag("--register-with-taints"))
        taints = [dict(zip(("key", "value", "effect"), it, strict=True)) for it in taints]
        new = {"metadata": {"labels": labels}, "spec": {"taints": taints}}
        new["status"] = {"conditions": []}
        node = self.api.nodes.setdefault(name or facts.hostname, new)
        node["status"]["nodeInfo"] = {"bootID": boot_id or facts.boot_id}


@pytest.fixture
def joinable(machine, internet):
    return Joinable(machine, internet)
