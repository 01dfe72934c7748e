"""Azure's side of a boot: custom data through real cloud-init, and the Custom Script Extension."""

import json
import uuid
from pathlib import Path

from tests.rig import network
from tests.rig.archives import tar, tree
from tests.rig.support import wait_until

AGENTBAKER = tree(Path(__file__).with_name("agentbaker"))
"""Stand-ins for an AKS image's entry points, its log collector and its guest agent."""

_EXTENSION = "/var/lib/waagent/Microsoft.Azure.Extensions.CustomScript-2.1.10"
_SEED = "/var/lib/cloud/seed/nocloud"
# Only the modules that AgentBaker's custom data uses: the others take long under emulation.
_CLOUD_CONFIG = """\
datasource_list: [NoCloud]
network: {config: disabled}
cloud_init_modules: [bootcmd, write-files, set_hostname]
cloud_config_modules: [runcmd]
cloud_final_modules: [scripts-user]
"""
_PATIENCE = 180


class Azure:
    def __init__(self, node):
        self._node = node
        self._number = -1

    def create_vm(self, custom_data, command=None, *, linger=0):
        """Boot the node's disk as a new VM, and type nothing. `command` is the extension's."""
        node = self._node
        node.machine.vm_id = str(uuid.uuid4())
        node.ssh(f"rm -rf {_EXTENSION} /etc/cloud/cloud-init.disabled")
        self._number = -1
        meta_data = {"instance-id": node.machine.vm_id, "local-hostname": network.NODE_NAME}
        files = {
            "/etc/cloud/cloud.cfg.d/90-rig.cfg": _CLOUD_CONFIG,
            f"{_SEED}/meta-data": json.dumps(meta_data),
            f"{_SEED}/user-data": custom_data,
            **(self._settings(command, linger) if command else {}),
        }
        verb = "enable" if command else "disable"
        node.ssh(
            f"tar --extract -C / && systemctl --no-reload {verb} walinuxagent && sync",
            stdin=tar(files),
        )
        node.machine.power_off()
        node.cluster.reset()
        node.machine.power_on()

    def run_extension(self, command):
        """Give the running VM the extension's next command, and return how that ended."""
        for path, content in self._settings(command, 0).items():
            self._node.put(path, content)
        self._node.ssh("systemctl restart walinuxagent")
        return self.extension_result()

    def extension_result(self):
        """`status`, `code`, `stdout` and `stderr`, once the extension has recorded them."""

        def ended():
            text = self._node.ssh.run(f"cat {_EXTENSION}/status/{self._number}.status").stdout
            status = json.loads(text)[0]["status"] if text else {}
            return "code" in status and status

        return wait_until(ended, "the extension's result", _PATIENCE, 2)

    def cloud_init_errors(self):
        """Waits for cloud-init to end."""
        result = wait_until(
            lambda: self._node.ssh.run("cat /run/cloud-init/result.json").stdout,
            "cloud-init to end",
            _PATIENCE,
            2,
        )
        return json.loads(result)["v1"]["errors"]

    def originals_run(self):
        """Which of AgentBaker's stand-ins have run on this disk, in order."""
        return self._node.ssh("cat /var/log/agentbaker-ran 2>/dev/null || true").splitlines()

    def _settings(self, command, linger):
        self._number += 1
        settings = json.dumps({"command": command, "linger": linger})
        return {f"{_EXTENSION}/config/{self._number}.settings": settings}
