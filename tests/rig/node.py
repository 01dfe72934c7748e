"""A running VM, as a test sees it."""

import json
import shlex

from tests.rig import network
from tests.rig.archives import tar
from tests.rig.disk_image import BUSYBOX_IMAGE
from tests.rig.support import RigError, tail, wait_until
from tests.support.paths import COMPLETE

FINAL_STATES = ("ready", "degraded", "failed", "observing")
PODS = "/api/v1/namespaces/default/pods"


class Node:
    name = network.NODE_NAME
    address = network.NODE_ADDRESS

    def __init__(self, guest, machine, cluster, imds, gpus):
        self.guest = guest
        self.machine, self.cluster, self.imds, self.gpus = machine, cluster, imds, gpus
        self.ssh = machine.ssh
        self.kubectl = cluster.kubectl
        self.reboot = machine.ssh.reboot

    def put(self, path, content):
        """Write a file from text, bytes or a Path, and its parent directories."""
        self.ssh("tar --extract --keep-directory-symlink -C /", stdin=tar({path: content}))

    def read(self, path):
        return self.ssh(f"cat {shlex.quote(path)}")

    def exists(self, path):
        return self.ssh(f"test -e {shlex.quote(path)} && echo yes || echo no") == "yes"

    def unit(self, name, field="ActiveState"):
        return self.ssh(f"systemctl show --value --property={field} {name}")

    def file_stamps(self):
        """Every configuration file and program, with what changes if it is written or replaced."""
        find = "shopt -s nullglob; find /etc /opt /usr/bin /usr/local /var/lib/kubelet/*kubeconfig"
        listed = self.ssh(f"{find} ! -type d ! -path {COMPLETE} -printf '%p %i %C@\\n'")
        return set(listed.splitlines())

    def service_runs(self):
        """Every service but the agent, with the id that systemd gives each of its starts."""
        shown = self.ssh("systemctl show --property=Id,InvocationID --state=active '*.service'")
        return {unit for unit in shown.split("\n\n") if "aks-node-agent.service" not in unit}

    def install_agent(self):
        self.ssh(f"{self.guest.install} {self.guest.package_path}")

    def start_agent(self):
        self.ssh("systemctl start aks-node-agent")

    def status(self):
        return json.loads(self.ssh("aks-node-agent status --json"))

    def result(self):
        """provision.json."""
        return json.loads(self.read("/var/log/azure/aks/provision.json"))

    def wait(self, *states, timeout=600, watch=lambda status: None):
        """The agent's status once it is in one of `states`, or else in a final state.

        It waits through reboots. `watch` is given each status on the way.
        """

        def reached():
            # Reading the file takes far less from the emulated CPUs than starting Python does.
            text = self.ssh.run("cat /run/aks-node-agent/status.json").stdout
            if not text:
                return False
            watch(status := json.loads(text))
            return status["state"] in (states or FINAL_STATES) and status

        return wait_until(
            reached, f"the agent to be {' or '.join(states or FINAL_STATES)}", timeout, 1
        )

    def kubernetes_node(self):
        """The cluster's Node object, or None."""
        return self.cluster.get(f"/api/v1/nodes/{self.name}")

    def problem(self):
        """The agent's condition on the Node, or nothing."""
        conditions = self.kubernetes_node()["status"]["conditions"]
        return next((each for each in conditions if each["type"] == "AksNodeAgentProblem"), {})

    def offered_slices(self):
        """The Node's allocatable MIG devices, counted by profile."""
        allocatable = self.kubernetes_node()["status"]["allocatable"].items()
        prefix = "nvidia.com/mig-"
        return {k.removeprefix(prefix): int(n) for k, n in allocatable if prefix in k and n != "0"}

    def wait_until_offered(self, slices):
        wait_until(lambda: self.offered_slices() == slices, f"the node to offer {slices}")

    def labels(self):
        return self.kubernetes_node()["metadata"]["labels"]

    def wait_for_layout(self, name):
        """Wait until the agent has answered the label `name` with success."""
        wait_until(
            lambda: self.labels().get("aks-node-agent/mig-applied") == name, f"layout {name}"
        )

    def wait_for_reason(self, text):
        """Wait until the agent gives this as the reason why the label is pending or has failed."""

        def reason():
            annotations = self.kubernetes_node()["metadata"]["annotations"]
            return json.loads(annotations["aks-node-agent/mig-status"])["reason"]

        wait_until(lambda: text in reason(), f"the reason to be {text}")

    def wait_until_ready(self):
        """The Node object, once the cluster sees it Ready in this boot."""
        boot_id = self.ssh.boot_id()

        def ready():
            node = self.kubernetes_node()
            if not node or node["status"]["nodeInfo"]["bootID"] != boot_id:
                return False
            conditions = {each["type"]: each["status"] for each in node["status"]["conditions"]}
            return conditions["Ready"] == "True" and node

        return wait_until(ready, "the node to be Ready")

    def run_pod(self, name="test", **container):
        """Start a busybox pod that sleeps, and return the Pod object once it is Running."""
        container = {"name": name, "image": BUSYBOX_IMAGE, "imagePullPolicy": "Never"} | container
        spec = {
            "nodeName": self.name,
            "containers": [container],
            "terminationGracePeriodSeconds": 1,
        }
        self.cluster.create(PODS, {"metadata": {"name": name}, "spec": spec})

        def running():
            pod = self.cluster.get(f"{PODS}/{name}")
            if pod["status"]["phase"] == "Failed":
                raise RigError(f"Pod {name} failed: {pod['status'].get('message')}")
            return pod["status"]["phase"] == "Running" and pod

        return wait_until(running, f"pod {name} to be Running")

    def power_cut(self):
        self.machine.power_off()
        self.machine.power_on()

    def logs(self):
        """What helps to explain a failure."""
        script = """for unit in containerd:10 kubelet:25 aks-node-agent:120; do
            echo "--- journal of ${unit%:*}"
            journalctl --quiet --no-hostname --unit ${unit%:*} --lines ${unit#*:} | cut -c-500
        done; systemctl --failed --no-legend"""
        try:
            return self.ssh(script, timeout=60)
        except RigError as error:
            return f"{error}\n--- serial console\n{tail(self.machine.console)}"
