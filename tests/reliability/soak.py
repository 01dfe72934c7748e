"""scripts/soak: the agent in the VM is killed, or loses power, at seeded moments of its work."""

import random
import re
import shlex
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import click

from tests.rig.display import tidy_exit
from tests.rig.payloads import DEMO
from tests.rig.rig import open_rig
from tests.rig.support import RigError, say, wait_until
from tests.support.paths import PROVISION_LOG

BLOWS = {"kill": 3, "power cut": 2}
"""How many times in one run. A repair gets one."""
STAGES = ("provisioning", "label change", "health fault")
PATIENCE = 180

_SETTINGS = {
    "/etc/aks-node-agent/agent.toml.d/soak.toml": (
        'mig_control = "label"\ndrift = "repair"\nhealth_interval = 15\n'
    )
}
_NEW_LAYOUT = "2x3g"
_REPAIR_SECONDS = 8
_STAMP = "/root/before-the-agent"
_CHANGED = f"find /etc /opt /usr/bin /usr/local /var/lib/aks-node-agent -xdev -cnewer {_STAMP}"
_UNITS = "aks-node-agent containerd kubelet nvidia-device-plugin"
_SURVEY = f"""
    {_CHANGED} ! -type d -printf '%p: mode %m %l\\n'
    {_CHANGED} -type f -size -1024k ! -name ledger.json -exec sha256sum {{}} +
    iptables -w -S FORWARD | grep DROP
    sysctl net.ipv4.ip_forward net.ipv4.tcp_retries2 net.bridge.bridge-nf-call-iptables
    systemctl show --property=Id,ActiveState,UnitFileState {_UNITS} | paste -s -d ' '
    systemctl --failed --plain --no-legend
    ctr -n k8s.io containers list --quiet
    ctr -n k8s.io images list --quiet
"""
# Past runs; and the digests of the serving key, the cards' UUIDs and the Node's pod range.
_KEYS_AND_TIMES = re.compile(
    r"/aks-node-agent/(runs/|timeline)|^\w+  .*/(kubeletserver|mig-\w+|10-containerd-net)\."
)
_CHANGE = re.compile(r"^\S+ info ([a-z-]+: (?!done in|skipped in).*)$", re.MULTILINE)
_ENDINGS = (" info ready", " warning degraded", " error failed")


@dataclass
class Reference:
    """What an undisturbed node logs in one stage, and how that leaves it."""

    moments: list
    end_state: Counter


def undisturbed(rig, last=STAGES[-1]):
    """The reference of each stage up to `last`."""
    node, references = _fresh_node(rig), {}
    for stage in STAGES[: STAGES.index(last) + 1]:
        logged = _lines_logged(node)
        _begin(node, stage)
        _finish(node, stage)
        if (status := node.wait())["state"] != "ready":
            raise RigError(f"The undisturbed {stage} is {status['state']}: {status['error']}")
        log = node.ssh(f"tail -n +{logged + 1} {PROVISION_LOG}")
        references[stage] = Reference(list(dict.fromkeys(_CHANGE.findall(log))), _end_state(node))
    return references


def disturbed(rig, references, seed):
    """How the end state differs from the reference's, after the seed's blows in its stage."""
    chance, node, blow, stage = random.Random(seed), _fresh_node(rig), blow_of(seed), stage_of(seed)
    for earlier in STAGES[: STAGES.index(stage)]:
        _begin(node, earlier)
        _finish(node, earlier)
    moments = _moments(node, stage, references[stage], chance, BLOWS[blow])
    node.ssh("sync")
    _begin(node, stage)
    for moment, wait in moments:
        say(f"Seed {seed}: {blow} {moment}")
        node.start_agent()
        if blow == "kill":
            agent = "agent=$(systemctl show --value --property=MainPID aks-node-agent)"
            gone = "while kill -0 $agent 2>/dev/null; do sleep 0.1; done"
            node.ssh(
                f"{agent}; {wait}; [ $agent -gt 1 ] && kill -9 $agent && {gone}", timeout=PATIENCE
            )
        else:
            node.ssh(wait, timeout=PATIENCE)
            node.power_cut()
    wait_until(lambda: node.unit("aks-node-agent") == "active", "systemd to start the agent", 90, 2)
    _finish(node, stage)
    found, expected = _end_state(node), references[stage].end_state
    return [
        *(f"lacks {line}" for line in expected - found),
        *(f"also has {line}" for line in found - expected),
    ]


def blow_of(seed):
    return "kill" if seed % 2 else "power cut"


def stage_of(seed):
    return STAGES[(seed - 1) // 2 % len(STAGES)]


def _begin(node, stage):
    if stage == "provisioning":
        node.start_agent()
    elif stage == "label change":
        node.kubectl("label", "node", node.name, f"nvidia.com/mig.config={_NEW_LAYOUT}")
    else:
        node.gpus.simctl("empty")


def _finish(node, stage):
    if stage == "provisioning":
        node.wait(timeout=PATIENCE)
        return
    if stage == "health fault":
        wait_until(lambda: node.gpus.layouts() == [["3g.40gb"] * 2] * 2, "the repair", 300, 2)
    node.wait("ready", timeout=300)
    # Until this boot's kubelet has reported, the Node has the offer and the answer of the last one.
    node.wait_until_ready()
    node.wait_until_offered({"3g.40gb": 4})
    node.wait_for_layout(_NEW_LAYOUT)
    wait_until(lambda: "is pending" not in str(node.wait()["warnings"]), "the label's answer")


def _moments(node, stage, reference, chance, count):
    """Each moment in words, and the command that waits for it.

    Moments go by the agent's log and not by the clock, so a seed means much the same on any host.
    """
    if stage == "health fault":  # A repair is no run, and so is not in that log.
        wait = "until grep -q MigDrift /run/aks-node-agent/status.json; do sleep 0.1; done"
        delay = chance.uniform(0, _REPAIR_SECONDS)
        return [(f"{delay:.2f} s after the fault is found", f"{wait}; sleep {delay:.2f}")]
    log = f"exec tail -n +{_lines_logged(node) + 1} -F -s 0.05 {PROVISION_LOG} 2>/dev/null"
    moments, choices = [], range(len(reference.moments))
    for index in sorted(chance.sample(choices, min(count, len(choices)))):
        line, delay = reference.moments[index], chance.uniform(0, 0.3)
        patterns = shlex.join(word for text in (line, *_ENDINGS) for word in ("-e", text))
        wait = f"grep -aqF {patterns} < <({log}); kill $! 2>/dev/null; sleep {delay:.2f}"
        moments.append((f"{delay:.2f} s after `{line}`", wait))
    return moments


def _lines_logged(node):
    return int(node.ssh(f"cat {PROVISION_LOG} 2>/dev/null | wc -l"))


def _fresh_node(rig):
    node = rig.boot(DEMO, gpu="h100-80gb", count=2, files=_SETTINGS)
    node.imds.vm_id = node.machine.vm_id  # The same for each run, since the saved state holds it.
    node.ssh(f"touch {_STAMP}; sync")
    return node


def _end_state(node):
    """One line for each fact, so that one that is there twice shows too."""
    status = node.status()
    if status["state"] == "ready":
        node.wait_until_ready()
    # Only a run warns of its payload, and a later boot has none.
    status["warnings"] = [text for text in status["warnings"] if not text.startswith("user data")]
    found = node.kubernetes_node()
    facts = [
        f"cordoned: {found['spec'].get('unschedulable')}",
        *(f"{k}: {v}" for k, v in found["metadata"]["annotations"].items() if "aks-node" in k),
        *(f"{key}: {status[key]}" for key in ("state", "exit_code", "error", "drift", "warnings")),
        f"verdict: {node.result()['ExitCode']}",
        f"layouts: {[sorted(layout) for layout in node.gpus.layouts()]}",
        *node.ssh(_SURVEY).splitlines(),
    ]
    return Counter(line for line in facts if not _KEYS_AND_TIMES.search(line))


@click.command()
@click.option("--runs", default=20, show_default=True, type=click.IntRange(1))
@click.option("--first-seed", default=1, show_default=True, help="Each run takes the next seed.")
@click.option("--kvm", is_flag=True, help="Use KVM in place of software emulation.")
def soak(runs, first_seed, kvm):
    """Kill the agent, or cut the VM's power, and compare the node with an undisturbed one.

    Ctrl-C prints the tally so far.
    """
    tally, start = Counter(), time.monotonic()
    with tidy_exit(), open_rig(kvm) as rig, suppress(KeyboardInterrupt):
        references = undisturbed(rig)
        for seed in range(first_seed, first_seed + runs):
            try:
                differences = disturbed(rig, references, seed)
            except RigError as error:
                differences = [str(error)]
            if differences:
                say(rig.node.logs())
            kind = f"{stage_of(seed)}, {blow_of(seed)}"
            click.echo(f"seed {seed}, {kind}: {'DIFFERS' if differences else 'the same'}")
            click.echo("".join(f"  {line}\n" for line in differences), nl=False)
            tally[kind, not differences] += 1
    for kind in dict.fromkeys(kind for kind, _ in tally):
        same, total = tally[kind, True], tally[kind, True] + tally[kind, False]
        click.echo(f"{kind}: {same} of {total} runs ended as the undisturbed one")
    click.echo(f"{time.monotonic() - start:.0f} s")
    raise SystemExit(not tally or not all(same for _, same in tally))


if __name__ == "__main__":
    soak(prog_name="scripts/soak")
