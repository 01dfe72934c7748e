"""From `systemctl start` to a registered node, in the VM. Each sample is a fresh guest."""

import base64
import json
import shlex
import time
from dataclasses import dataclass

from tests.bench import idle
from tests.bench.figures import Figure, alternate, column
from tests.bench.mig import LATENCY
from tests.rig import payloads
from tests.rig.support import RigError, say, wait_until

_UPTIME = "cut -d' ' -f1 /proc/uptime"
_RELOADS = "journalctl --quiet --output=cat _PID=1 | grep -cE '^Reloading(\\.|\\.\\.\\.)$' || true"
_LIBRARIES = "cattrs, click, pydbus, pyudev, requests, structlog, tenacity, tomli_w, yaml"
_IMPORTS = f"import sys; sys.path.insert(0, '/usr/lib/aks-node-agent'); import {_LIBRARIES}"
_SERVING_FILES = [f"/etc/kubernetes/certs/kubeletserver.{kind}" for kind in ("crt", "key")]
_LAYOUT = payloads.DEMO["gpu_config"]["mig_profile_layout"]


@dataclass(frozen=True)
class Scenario:
    boot: dict
    image: str = "true"
    """What the image would already hold. It is not timed, for the agent or for the floor."""
    before_floor: str = "true"
    """Not timed."""
    before_kubelet: str = "true"
    """The floor's own work between containerd's start and kubelet's."""


_PLAIN = Scenario({})
_GPUS = Scenario(
    {"payload": payloads.DEMO, "gpu": "h100-80gb", "count": 8, "nvswitches": 4},
    image=f"""/usr/lib/rig/gpu/entrypoint install; nvidia-modprobe
        dpkg --install /opt/{{nvidia-device-plugin,datacenter-gpu-*,dcgm-exporter}}/downloads/*.deb
        simctl latency mutating {LATENCY}""",
    before_floor=f"""aks-node-agent mig apply {",".join(_LAYOUT)}
        touch /run/aks-node-agent-mig.done""",
    before_kubelet=f"""systemctl start nvidia-modprobe nvidia-persistenced
        systemctl start nvidia-fabricmanager
        sleep {(1 + 2 * len(_LAYOUT)) * LATENCY:.1f} # one GPU's mutating calls
        systemctl start nvidia-device-plugin
        systemctl start --no-block nvidia-dcgm nvidia-dcgm-exporter""",
)


def without_gpus(rig, rounds=5):
    yield from _compare(rig, _PLAIN, rounds, at_most=1.4)


def with_gpus(rig, rounds=2):
    yield from _compare(rig, _GPUS, rounds, at_most=1.6)


def _compare(rig, scenario, rounds, at_most):
    trial = _Trial(rig, scenario)
    runs, floors = alternate(rounds, trial.agent, trial.floor)
    registered, floor = column(runs, "registered"), column(floors, "registered")
    bare = [each["registered"] - each["python"] for each in floors]
    yield Figure("`systemctl start` to registered", "s", registered, floor, at_most)
    yield Figure("... beside the floor without its Python process", "s", registered, bare)
    for part in runs[0]["parts"]:
        yield Figure(f"... {part}", "s", [each["parts"][part] for each in runs])
    yield Figure("`daemon-reload`s in the whole run", "", column(runs, "reloads"))
    yield Figure("Reboots", "", column(runs, "reboots"), exactly=0)
    yield from idle.figures(column(runs, "idle"))


class _Trial:
    """The floor gets the files that the agent left in the guest before it."""

    def __init__(self, rig, scenario):
        self._rig, self._scenario = rig, scenario
        self._final_files = b""

    def agent(self):
        node = self._boot()
        boot_id, reloads = node.ssh.boot_id(), int(node.ssh(_RELOADS))
        registered, began = _until_registered(node, f"{_UPTIME}; systemctl start aks-node-agent")
        if (status := node.wait())["state"] != "ready":
            raise RigError(f"The agent is {status['state']}: {status['error']}\n{node.logs()}")
        steps = [step for phase in status["phases"] for step in phase["steps"]]
        slow = {step["key"]: step["seconds"] for step in steps if step["seconds"] >= 0.2}
        parts = _parts(status, float(began))
        say(f"Registered in {registered:.1f} s. {json.dumps(parts | slow, indent=2)}")
        self._final_files = _pack(node, steps)
        return {
            "registered": registered,
            "parts": parts,
            "reloads": int(node.ssh(_RELOADS)) - reloads,
            "reboots": int(node.ssh.boot_id() != boot_id),
            "idle": idle.observe(node),
        }

    def floor(self):
        node, scenario = self._boot(), self._scenario
        _bash(node, scenario.before_floor)
        node.ssh("tar --extract --keep-directory-symlink -C /", stdin=self._final_files)
        _bash(
            node,
            """ln -f /opt/bin/kubelet-[0-9]* /opt/bin/kubelet
            /lib/systemd/systemd-modules-load; /lib/systemd/systemd-sysctl; sync""",
        )
        registered, said = _until_registered(
            node,
            f"""{_UPTIME}; python3 -I -c {shlex.quote(_IMPORTS)}; {_UPTIME}
            systemctl daemon-reload
            systemctl start containerd
            {scenario.before_kubelet}
            systemctl start --no-block kubelet""",
        )
        before, after = map(float, said.split())
        say(f"The floor registered in {registered:.1f} s, {after - before:.1f} s of it Python's.")
        return {"registered": registered, "python": after - before}

    def _boot(self):
        node = self._rig.boot(**self._scenario.boot)
        _bash(node, f"{self._scenario.image}\nsync")
        return node


def _bash(node, script):
    return node.ssh(f"bash -ec {shlex.quote(script)}")


def _until_registered(node, script):
    """The seconds until the API server has the Node, and what the script printed."""
    if node.kubernetes_node():
        raise RigError("The cluster still has the Node of an earlier guest")
    start = time.monotonic()
    said = _bash(node, script)
    wait_until(node.kubernetes_node, "the node to register", timeout=180, interval=0.2)
    return time.monotonic() - start, said


def _parts(status, began):
    phases = {phase["name"]: phase for phase in status["phases"]}
    kubelet = next(it for it in phases["join"]["steps"] if it["key"] == "unit:kubelet.service")
    first = phases["os"]["started"]
    return {
        "of which imports, IMDS and validation": first - began,
        "of which the phases, up to kubelet's start": kubelet["started"] - first,
    }


def _pack(node, steps):
    changed = (step["key"].partition(":") for step in steps if step["change"])
    paths = [path for kind, _, path in changed if kind in ("file", "directory")]
    command = shlex.join(
        ["tar", "--create", "--no-recursion", "--ignore-failed-read", *paths, *_SERVING_FILES]
    )
    return base64.b64decode(_bash(node, f"set -o pipefail; {command} | base64"))
