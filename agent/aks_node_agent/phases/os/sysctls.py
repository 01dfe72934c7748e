"""Kernel parameters, in files for the next boot and in the running kernel."""

from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

from aks_node_agent.config.failure import ExitCode
from aks_node_agent.config.model import NodeConfig, sysctl_settings
from aks_node_agent.config.model.views import parse_sysctls
from aks_node_agent.engine.outline import Item, Warn
from aks_node_agent.host.facts import Facts
from aks_node_agent.steps.file import File
from aks_node_agent.steps.kernel import Sysctls

_DIRECTORY = "/etc/sysctl.d"
_AKS_FILE = "999-sysctl-aks.conf"

# An AKS image has these in 60-CIS.conf. kubelet's --protect-kernel-defaults checks the first three.
_FOR_KUBELET = {
    "vm.overcommit_memory": "1",
    "kernel.panic": "10",
    "kernel.panic_on_oops": "1",
    "kernel.pid_max": "4194304",
    "fs.inotify.max_user_watches": "1048576",
    "fs.inotify.max_user_instances": "1024",
}
_FORWARDING = {
    "net.ipv4.ip_forward": "1",
    "net.ipv4.conf.all.forwarding": "1",
    "net.ipv6.conf.all.forwarding": "1",
    "net.bridge.bridge-nf-call-iptables": "1",
}
_DEFAULTS = {
    "net.ipv4.tcp_retries2": "8",
    "net.core.message_burst": "80",
    "net.core.message_cost": "40",
    "net.core.somaxconn": "16384",
    "net.ipv4.tcp_max_syn_backlog": "16384",
    "net.ipv4.neigh.default.gc_thresh1": "4096",
    "net.ipv4.neigh.default.gc_thresh2": "8192",
    "net.ipv4.neigh.default.gc_thresh3": "16384",
}
_AZURE_RESERVED_PORT = 65330
"""Azure's host uses this UDP port, so a DNS query that drew it would get no answer."""


def sysctls(config: NodeConfig, facts: Facts) -> Iterator[Item]:
    # In the order of their names, which is the order in which they are applied at boot.
    files = {
        "60-kubelet.conf": _FOR_KUBELET,
        "99-force-bridge-forward.conf": _FORWARDING,
        _AKS_FILE: _tuning(config),
    }
    if facts.exists(f"{_DIRECTORY}/60-CIS.conf"):
        del files["60-kubelet.conf"]
    wanted: dict[str, str] = {}
    for name, values in files.items():
        wanted |= values
        lines = (f"{key}={value}\n" for key, value in sorted(values.items()))
        yield File(f"{_DIRECTORY}/{name}", "".join(lines), code=ExitCode.SYSCTL)
    if not facts.exists("/proc/sys/net/ipv6"):
        del wanted["net.ipv6.conf.all.forwarding"]
    yield Sysctls(wanted, follows=(f"file:{_DIRECTORY}/*",))
    yield from _overridden_at_boot(files, facts)


def _tuning(config: NodeConfig) -> dict[str, str]:
    values = _DEFAULTS | {key: value for key, value in sysctl_settings(config).items() if value}
    match values.get("net.ipv4.ip_local_port_range", "").split():
        case [_, last] if last.isdecimal() and int(last) >= _AZURE_RESERVED_PORT:
            values.setdefault("net.ipv4.ip_local_reserved_ports", str(_AZURE_RESERVED_PORT))
    return values


def _overridden_at_boot(ours: Mapping[str, Mapping[str, str]], facts: Facts) -> Iterator[Warn]:
    last_set = {key: (name, value) for name in ours for key, value in ours[name].items()}
    for path in facts.glob(f"{_DIRECTORY}/*.conf"):
        for key, value in parse_sysctls(facts.text(path)).items():
            theirs = PurePosixPath(path).name
            if theirs not in ours and key in last_set:
                name, wanted = last_set[key]
                if theirs > name and value.split() != wanted.split():
                    yield Warn(f"{path} will set {key} to {value}, not {wanted}, at the next boot")
