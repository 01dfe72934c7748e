"""Which VM the saved state belongs to, and the reboots that the agent has made of it."""

import time
from dataclasses import asdict, dataclass, field

from aks_node_agent.engine import store
from aks_node_agent.host.kubernetes import KUBECONFIG
from aks_node_agent.host.machine import Host
from aks_node_agent.host.systemd import KUBELET_UNIT, Systemd
from aks_node_agent.payload.envelopes import PAYLOAD_FILES
from aks_node_agent.report import verdict
from aks_node_agent.run import accepted

RECORD = "vm"
# A split payload's command skips its own boothook where it finds the last of these.
DELIVERED_FILES = (*PAYLOAD_FILES, "/opt/azure/containers/boothook.sh", "/opt/bin/boothook.sh")


@dataclass
class Identity:
    vm_id: str
    payloads_after: float | None = None
    """On a captured image, payload files older than this wall-clock time are the builder's."""
    reboots: dict[str, str] = field(default_factory=dict)
    """For each set of GPU UUIDs, the boot that was ended for its sake."""
    claimed: bool = True
    """A run has begun on this VM, which is how a node that others provisioned is told apart."""

    def save(self, host: Host) -> None:
        store.save(host, RECORD, asdict(self))


def saved_identity(host: Host) -> Identity | None:
    return store.load(host, RECORD, lambda record: Identity(**record))


def claim_machine(host: Host) -> Identity:
    identity = saved_identity(host) or Identity(vm_id(host), claimed=False)
    if not identity.claimed:
        identity.claimed = True
        identity.save(host)
    return identity


def is_ours(host: Host) -> bool:
    identity = saved_identity(host)
    return bool(identity and identity.claimed and identity.vm_id == vm_id(host))


def provisioned_by_others(host: Host) -> bool:
    if (identity := saved_identity(host)) and identity.claimed:
        return False
    return host.files.exists(verdict.COMPLETE) or host.files.exists(KUBECONFIG) or is_live(host)


def has_verdict(host: Host) -> bool:
    """provision.complete is there, and not from the VM that this disk was captured from.

    It needs no lock: a stale marker is removed before the identity is renewed.
    """
    identity = saved_identity(host)
    stale = identity and identity.claimed and identity.vm_id != vm_id(host)
    return not stale and host.files.exists(verdict.COMPLETE)


def has_own_verdict(host: Host) -> bool:
    return is_ours(host) and host.files.exists(verdict.COMPLETE)


def leave_captured_image_behind(host: Host) -> None:
    """On another VM than the state's, start afresh. The ledger stays, as its files do."""
    identity = saved_identity(host)
    if not identity or identity.vm_id == vm_id(host):
        return
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    if identity.claimed:
        host.progress("this disk was captured from another VM; starting afresh")
        retire_kubelet(host)
        stale = [path for path in DELIVERED_FILES if _is_older(host, path, booted)]
        for path in (*traces_of_vm(host), *stale):
            host.files.remove(path)
    Identity(vm_id(host), payloads_after=booted, claimed=False).save(host)


def retire_kubelet(host: Host) -> None:
    systemd = Systemd(host)
    enabled = systemd.enablement(KUBELET_UNIT) == "enabled"
    if enabled:
        systemd.set_enablement("disable", KUBELET_UNIT)
    if systemd.booted and (enabled or is_live(host)):
        systemd.job("stop", KUBELET_UNIT)


def traces_of_vm(host: Host) -> list[str]:
    """What a run leaves that holds for one VM alone: its payload, verdict and keys."""
    return [
        *(store.record_path(host, name) for name in accepted.RECORDS),
        *host.files.half_written(host.settings.state_dir),
        *(verdict.COMPLETE, verdict.BASE_COMPLETE, verdict.RESULT, KUBECONFIG),
        *host.files.glob("/var/lib/kubelet/pki/*"),
        *host.files.glob("/etc/kubernetes/certs/kubeletserver.*"),
    ]


def _is_older(host: Host, path: str, moment: float) -> bool:
    modified = host.files.modified(path)
    return modified is not None and modified < moment


def is_live(host: Host) -> bool:
    return not Systemd(host).state(KUBELET_UNIT).stopped


def vm_id(host: Host) -> str:
    # The firmware's copy of IMDS's vmId: it is there during an IMDS outage too.
    return host.files.text("/sys/class/dmi/id/product_uuid").strip().lower()
