"""The life of each package on a node: install, first boot, upgrade, removal.

The tests of a class are steps of one story, on one VM.
"""

import json
import os
import re
import sys

import pytest

from tests.rig import network
from tests.rig.archives import tar
from tests.rig.node import PODS
from tests.rig.support import CHECKOUT, run

SETTINGS = "/etc/aks-node-agent/agent.toml"
DROP_IN = f"{SETTINGS}.d/rig.toml"
START_SCRIPT = "/opt/azure/containers/provision_start.sh"
# The guest is Debian, so its rpm database knows nothing of what is installed.
INSTALL = {"deb": "dpkg --install", "rpm": "rpm --upgrade --nodeps"}
REMOVE = {"deb": "dpkg --remove", "rpm": "rpm --erase"}
MIG_NODE = {"gpu_config": {"config_gpu_driver": True, "gpu_instance_profile": "MIG3g"}}


def workload(node):
    """What must not change: the runs of the services and of the pod, and the partitions."""
    (container,) = node.cluster.get(f"{PODS}/test")["status"]["containerStatuses"]
    return (
        [node.unit(name, "InvocationID") for name in ("containerd", "kubelet")],
        container["containerID"],
        node.ssh("pgrep --exact busybox"),
        node.gpus.simctl("calls"),
    )


@pytest.mark.parametrize("kind", ["deb", "rpm"], scope="class")
class TestSystemPackage:
    @pytest.fixture(scope="class")
    @classmethod
    def node(cls, kind, dist, rig, tmp_path_factory):
        later = tmp_path_factory.mktemp("later")
        # Another time too, so that bytecode left from the first release would be stale.
        environment = os.environ | {"SOURCE_DATE_EPOCH": "1700000000"}
        run(CHECKOUT / "scripts/build", "--out", later, "--release", "2", kind, env=environment)
        files = {
            f"/root/first.{kind}": next(dist.glob(f"*.{kind}")),
            f"/root/later.{kind}": next(later.iterdir()),
        }
        node = rig.boot(MIG_NODE, source="custom-data", gpu="h100-80gb", files=files, install=False)
        # What the rig puts there ahead of a package.
        node.ssh("mv /usr/lib/aks-node-agent /root/bytecode && rm -r /etc/aks-node-agent")
        node.ssh(f"cp {START_SCRIPT} /root/original")
        return node

    def test_in_a_chroot_it_is_enabled_and_leaves_no_state(self, kind, node):
        added = node.ssh(f"""set -e; mkdir -p /mnt/build/{{upper,work,root}}; cd /mnt/build
            mount -t overlay overlay -o lowerdir=/,upperdir=upper,workdir=work root
            mount --bind /dev root/dev; mount -t proc proc root/proc
            cp -a /root/bytecode root/usr/lib/aks-node-agent
            chroot root {INSTALL[kind]} /root/first.{kind} >&2
            chroot root aks-node-agent doctor --image --json >doctor.json || true
            umount --recursive root; find upper ! -type d -printf '/%P\\n'""").splitlines()
        assert "/etc/systemd/system/multi-user.target.wants/aks-node-agent.service" in added
        expected = (
            r"/usr/|/etc/aks-node-agent/agent.toml$|/etc/systemd/system/|/opt/azure/containers/.*\.sh"
            r"|/var/lib/(dpkg|rpm)/|/var/log/dpkg.log|/root/.rpmdb/"
        )
        assert [path for path in added if not re.match(expected, path)] == []

    def test_doctor_finds_that_chroot_fit_to_boot(self, node):
        report = json.loads(node.read("/mnt/build/doctor.json"))
        verdicts = {check["name"]: check["verdict"] for check in report["checks"]}
        assert report["healthy"], report
        assert {verdicts[name] for name in ("unit", "programs", "pygobject", "state")} == {"ok"}

    def test_on_a_running_machine_it_is_enabled_and_not_started(self, kind, node):
        node.ssh(f"{INSTALL[kind]} /root/first.{kind}")
        assert node.unit("aks-node-agent", "UnitFileState") == "enabled"
        assert node.unit("aks-node-agent") == "inactive"
        assert not node.exists("/var/lib/aks-node-agent")
        assert node.ssh("ls /usr/lib/aks-node-agent/aks_node_agent/__pycache__")
        assert "aks-node-agent" in node.read(START_SCRIPT)

    def test_bash_completes_a_command(self, node):
        words = "COMP_WORDS=(aks-node-agent stat); COMP_CWORD=1"
        completion = "source /usr/share/bash-completion/completions/aks-node-agent"
        script = (
            f"{completion}; {words}; _aks_node_agent_completion aks-node-agent; echo $COMPREPLY"
        )
        assert node.ssh(script) == "status"

    def test_the_first_boot_provisions_with_no_command_typed(self, node):
        node.ssh(f"echo 'imds_url = \"{network.IMDS_URL}\"' >{DROP_IN}")
        node.ssh(f"echo 'health_interval = 60' >>{SETTINGS}")
        node.reboot()
        assert node.wait(timeout=400)["state"] == "ready"
        assert node.gpus.layouts() == [["3g.40gb"] * 2]
        assert "ordering cycle" not in node.ssh("journalctl --boot _PID=1")
        node.wait_until_ready()
        node.run_pod()

    def test_an_upgrade_restarts_only_the_daemon_and_keeps_the_settings(self, kind, node):
        before = workload(node), node.read(SETTINGS)
        daemon = node.unit("aks-node-agent", "InvocationID")
        node.ssh(f"{INSTALL[kind]} /root/later.{kind}")
        assert node.wait(timeout=120)["state"] == "ready"
        assert node.unit("aks-node-agent", "InvocationID") != daemon
        assert node.unit("aks-node-agent", "UnitFileState") == "enabled"
        assert (workload(node), node.read(SETTINGS)) == before
        assert "aks-node-agent" in node.read(START_SCRIPT)

    def test_removal_leaves_a_working_node_and_says_what_is_lost(self, kind, node):
        before = workload(node)
        output = node.ssh(f"{REMOVE[kind]} aks-node-agent 2>&1")
        assert "the next boot does not rebuild the MIG layout" in output
        assert workload(node) == before
        assert node.unit("aks-node-agent") == "inactive"
        assert not node.exists("/usr/lib/aks-node-agent")
        assert node.read(START_SCRIPT) == node.read("/root/original")
        assert node.exists("/var/lib/aks-node-agent/accepted.json")
        if kind == "deb":
            node.ssh(f"rm {DROP_IN}; dpkg --purge aks-node-agent")
            assert not node.exists("/var/lib/aks-node-agent")
            assert not node.exists("/etc/aks-node-agent")
        assert node.ssh("find /etc/systemd -name aks-node-agent.service") == ""
        # As at the next boot, kubelet pulls in the unit whose program has gone.
        node.ssh("rm /run/aks-node-agent-mig.done; systemctl restart kubelet")
        assert node.unit("aks-node-agent-mig") == "inactive"
        node.run_pod("later")


def test_the_wheel_provisions_a_node(dist, rig, tmp_path):
    payload = json.dumps(rig.payload(MIG_NODE))
    node = rig.boot(payload, source="/root/payload.json", gpu="h100-80gb", install=False)
    # The guest has no way to a registry, so the host fetches the wheels for the guest's Python.
    version = node.ssh("python3 --version").split()[1]
    download = ("download", "--only-binary=:all:", "--python-version", version, "--dest", tmp_path)
    run(sys.executable, "-m", "pip", *download, "pip", next(dist.glob("*.whl")))
    node.machine.unpack([tar({f"/root/wheels/{file.name}": file for file in tmp_path.iterdir()})])
    environment = "/opt/agent"
    node.ssh(f"""set -e; rm -r /usr/lib/aks-node-agent; cd /root/wheels
        python3 -m venv --without-pip {environment}
        PYTHONPATH=$(echo pip-*.whl) {environment}/bin/python -m pip \\
            install --no-index --no-compile --find-links . aks-node-agent""")

    node.ssh(f"{environment}/bin/aks-node-agent apply /root/payload.json", timeout=400)
    assert node.gpus.layouts() == [["3g.40gb"] * 2]
    assert environment in node.unit("aks-node-agent-mig", "ExecStart")
    node.wait_until_ready()
