"""Unties a disk from its VM: by `reset` before a capture, or at a captured disk's first boot."""

import time

from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.config.redactor import Redactor
from aks_node_agent.engine.ledger import Ledger, undo
from aks_node_agent.engine.step import Claim
from aks_node_agent.host import records
from aks_node_agent.host.facts import Facts
from aks_node_agent.host.locks import locked
from aks_node_agent.host.machine import Host
from aks_node_agent.host.records import Scope
from aks_node_agent.host.systemd import AGENT_UNIT, KUBELET_UNIT, Systemd
from aks_node_agent.node import payloads
from aks_node_agent.node.state import Vm, provisioned_by_others, vm_id
from aks_node_agent.payload.envelopes import PAYLOAD_FILES
from aks_node_agent.payload.sources import CUSTOM_DATA_FILES

# A split payload's command skips its own boothook where it finds the last of these.
DELIVERED_FILES = (*PAYLOAD_FILES, "/opt/azure/containers/boothook.sh", "/opt/bin/boothook.sh")
LOCK_TIMEOUT = 60
_NO_VM = "sealed"


def reset_disk(host: Host, *, force: bool) -> list[str]:
    """Seal the disk, and return the paths that were removed or rid of a secret.

    The ledger stays, as the files in it do: the next payload takes away those it does not want.
    """
    host.files.make_directory(host.settings.run_dir)  # Without root, say so before all else.
    systemd = Systemd(host)
    if systemd.booted:
        if Facts(host).is_live and not force:
            raise Failure(
                "kubelet is running, and a reset would take this node out of its cluster",
                ExitCode.NEEDS_FORCE,
                hint="Drain the node, then pass --force.",
            )
        # Or it would find this VM's payload again.
        if not systemd.state(AGENT_UNIT).stays_stopped:
            systemd.job("stop", AGENT_UNIT)
    with locked(host, "run", wait=LOCK_TIMEOUT):
        cleared = records.delete(host, Scope.BOOT)
        if provisioned_by_others(host):
            host.warn("something else provisioned this node; its files and kubelet are left alone")
            cleared += records.delete(host, Scope.VM, shared=False)
        else:
            _disable_kubelet(host)
            cleared += [*_remove_secrets(host), *records.delete(host, Scope.VM)]
            cleared += _remove(host, list(filter(host.files.exists, DELIVERED_FILES)))
            if Vm.load(host):
                # To the next boot this is a captured disk, so it distrusts the custom data on it.
                Vm(_NO_VM, claimed=False).save(host)
    if kept := [path for path in CUSTOM_DATA_FILES if host.files.exists(path)]:
        host.warn(
            f"custom data may hold secrets, and is still in {', '.join(kept)}; "
            "run `cloud-init clean` and `waagent -deprovision` before the capture"
        )
    return cleared


def forget_captured_vm(host: Host) -> None:
    """Delete the VM-scope records if they belong to another VM. Call it with the run lock."""
    vm = Vm.load(host)
    if not vm or vm.vm_id == vm_id(host):
        return
    starts, uptime = _boot_starts(host)

    def is_builders(path: str) -> bool:
        written = host.files.modified(path)
        return written is not None and not any(0 <= written - it <= uptime + 1 for it in starts)

    if vm.claimed:
        host.progress("this disk was captured from another VM; removing that VM's state")
        _disable_kubelet(host)
        _remove(host, list(filter(is_builders, DELIVERED_FILES)))
    records.delete(host, Scope.VM, shared=vm.claimed)
    Vm(vm_id(host), payloads_after=min(starts), claimed=False).save(host)


def _boot_starts(host: Host) -> tuple[list[float], float]:
    """Return when this boot began, by the clock now and by the clock then, and its length.

    The two differ once a time server has stepped the clock. systemd makes the first entries of
    /run/systemd as it starts, so their times keep the earlier clock.
    """
    uptime = time.clock_gettime(time.CLOCK_BOOTTIME)
    early = filter(None, map(host.files.modified, host.files.glob("/run/systemd/*")))
    now = time.time() - uptime
    return [now, min(early, default=now)], uptime


def _disable_kubelet(host: Host) -> None:
    systemd = Systemd(host)
    enabled = systemd.enablement(KUBELET_UNIT) == "enabled"
    if enabled:
        systemd.set_enablement("disable", KUBELET_UNIT)
    if systemd.booted and (enabled or not systemd.state(KUBELET_UNIT).stays_stopped):
        systemd.job("stop", KUBELET_UNIT)


def _remove(host: Host, paths: list[str]) -> list[str]:
    for path in paths:
        host.files.remove(path)
    return paths


def _remove_secrets(host: Host) -> list[str]:
    redact = Redactor()
    stored = (payloads.load(host, record) for record in (records.ACCEPTED, records.CANDIDATE))
    payloads.learn_secrets(redact, *stored)
    ledger = Ledger.load(host)
    owned = {key: it.claim for key, it in ledger.owned.items()}
    secret = {key: claim for key, claim in owned.items() if _is_secret(host, claim, redact)}
    for key, claim in secret.items():
        if change := undo(claim).diff(host):
            change.apply()
        del ledger.owned[key]
    if secret:
        ledger.save(host)
    return [claim.target for claim in secret.values()]


def _is_secret(host: Host, claim: Claim, redact: Redactor) -> bool:
    if claim.kind not in ("file", "lines") or (mode := host.files.mode(claim.target)) is None:
        return False
    private = claim.kind == "file" and not mode & 0o004
    return private or redact.finds_secret(host.files.text(claim.target))
