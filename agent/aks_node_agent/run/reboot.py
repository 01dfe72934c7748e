"""The one reboot that an A100's MIG mode needs, made without stranding the platform."""

import json

from aks_node_agent.config.failure import ExitCode, Failure, RebootRequired
from aks_node_agent.host.facts import Facts
from aks_node_agent.host.machine import Host
from aks_node_agent.host.systemd import KUBELET_UNIT, Systemd
from aks_node_agent.run.identity import claim_machine

_PLATFORM_PATIENCE = 300
_EXTENSIONS = "/var/lib/waagent/Microsoft.Azure.Extensions.CustomScript-*"


def objection(host: Host, needed: RebootRequired) -> Failure | None:
    """Why the agent may not reboot for these GPUs."""
    boot_id = Facts(host).boot_id
    started = Systemd(host).properties(KUBELET_UNIT, "ActiveState,ExecMainStartTimestampMonotonic")
    if claim_machine(host).reboots.get(_gpu_set(needed), boot_id) != boot_id:
        reason, hint = "and a reboot has not helped", "Redeploy or replace the VM."
    elif started["ActiveState"] != "inactive" or int(
        started.get("ExecMainStartTimestampMonotonic", 0)
    ):
        reason, hint = "but kubelet has started", "Drain the node and reboot it."
    else:
        return None
    return Failure(f"{needed.cause}, {reason}", ExitCode.REBOOT_REQUIRED, hint=hint)


def record(host: Host, needed: RebootRequired) -> None:
    identity = claim_machine(host)
    identity.reboots[_gpu_set(needed)] = Facts(host).boot_id
    identity.save(host)


def reboot(host: Host) -> None:
    """The extension never runs a command twice, so it must record its result first."""
    waiting, told = host.within(_PLATFORM_PATIENCE), ""
    while (busy := _platform_at_work(host)) and waiting.time_left > 0:
        if busy != told:
            host.progress(f"waiting for {busy} before the reboot")
            told = busy
        waiting.sleep(1)
    if busy:
        host.warn(f"{busy} has not finished after {_PLATFORM_PATIENCE} s; rebooting all the same")
    host.progress("rebooting to change the MIG mode")
    host.run("systemctl", "reboot")


def reboot_before_kubelet(host: Host, needed: RebootRequired) -> Failure:
    """On a later boot, where no extension is waiting. Returns what to report until it happens."""
    if host.settings.reboot == "never":
        return needed
    if refusal := objection(host, needed):
        return refusal
    record(host, needed)
    host.run("systemctl", "reboot")
    return needed


def _platform_at_work(host: Host) -> str:
    files = host.files
    if files.exists("/run/cloud-init/status.json") and not files.exists(
        "/run/cloud-init/result.json"
    ):
        return "cloud-init"
    for extension in files.glob(_EXTENSIONS):
        if not files.path(extension).is_dir():
            continue
        numbers = [
            int(number)
            for path in files.glob(f"{extension}/config/*.settings")
            if (number := files.path(path).stem).isdigit()
        ]
        if not numbers or not _has_ended(files.text(f"{extension}/status/{max(numbers)}.status")):
            return "the Custom Script Extension"
    return ""


def _has_ended(status_file: str) -> bool:
    try:
        return json.loads(status_file)[0]["status"]["status"] in ("success", "error")
    except (ValueError, LookupError, TypeError):
        return False


def _gpu_set(needed: RebootRequired) -> str:
    return ",".join(sorted(needed.gpu_uuids))
