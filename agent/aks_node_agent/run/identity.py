"""Which VM the saved state belongs to, and the reboots that the agent has made of it."""

import time
from dataclasses import asdict, dataclass, field

from aks_node_agent.engine import store
from aks_node_agent.host.kubernetes import KUBECONFIG
from aks_node_agent.host.machine import Host
from aks_node_agent.host.systemd import Systemd
from aks_node_agent.report import verdict
from aks_node_agent.run import accepted

RECORD = "vm"
KUBELET = "kubelet.service"


@dataclass
class Identity:
    vm_id: str
    payloads_after: float | None = None
    """On a captured image, payload files older than this wall-clock time are the builder's."""
    reboots: dict[str, str] = field(default_factory=dict)
    """For each set of GPU UUIDs, the boot that was ended for its sake."""

    def save(self, host: Host) -> None:
        store.save(host, RECORD, asdict(self))


def saved_identity(host: Host) -> Identity | None:
    """None until the first run, which is how a node that others provisioned is told apart."""
    return store.load(host, RECORD, lambda record: Identity(**record))


def claim_machine(host: Host) -> Identity:
    if not (identity := saved_identity(host)):
        identity = Identity(_vm_id(host))
        identity.save(host)
    return identity


def leave_captured_image_behind(host: Host) -> None:
    """On another VM than the state's, start afresh. The ledger stays, as its files do."""
    identity = saved_identity(host)
    if not identity or identity.vm_id == _vm_id(host):
        return
    host.progress("this disk was captured from another VM; starting afresh")
    accepted.discard(host, "candidate")
    accepted.discard(host, "accepted")
    systemd = Systemd(host)
    if systemd.enablement(KUBELET) == "enabled":
        systemd.set_enablement("disable", KUBELET)
        systemd.job("stop", KUBELET)
    credentials = (KUBECONFIG, *host.files.glob("/var/lib/kubelet/pki/*"))
    for path in (verdict.COMPLETE, verdict.RESULT, *credentials):
        host.files.remove(path)
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    Identity(_vm_id(host), payloads_after=booted).save(host)


def is_live(host: Host) -> bool:
    return not Systemd(host).state(KUBELET).stopped


def _vm_id(host: Host) -> str:
    # The firmware's copy of IMDS's vmId: it is there during an IMDS outage too.
    return host.files.text("/sys/class/dmi/id/product_uuid").strip().lower()
