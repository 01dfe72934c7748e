"""Kernel modules that the node needs, and those that an unpatched kernel must not load."""

import re
from collections.abc import Iterator

from aks_node_agent.config.failure import ExitCode
from aks_node_agent.config.model import NodeConfig
from aks_node_agent.engine.outline import Item
from aks_node_agent.engine.retry import ONCE
from aks_node_agent.engine.step import OnFailure
from aks_node_agent.host.facts import Facts
from aks_node_agent.host.machine import Host
from aks_node_agent.phases.os.shared import conf_file
from aks_node_agent.steps.action import Action
from aks_node_agent.steps.file import File
from aks_node_agent.steps.kernel import Module

# Each lets a local user become root (CVE-2026-31431 and DirtyFrag).
_VULNERABLE = ("algif_aead", "esp4", "esp6", "rxrpc")
_FIRST_FIXED = {
    ("22.04", "azure"): (5, 15, 0, 1116),
    ("22.04", "generic"): (5, 15, 0, 181),
    ("24.04", "azure"): (6, 8, 0, 1058),
    ("24.04", "generic"): (6, 8, 0, 124),
}
_FIRST_UNAFFECTED_RELEASE = "26.04"
_NAMES = "|".join(_VULNERABLE)
_DENIAL = re.compile(
    rf"^(?:install[ \t]+(?:{_NAMES})[ \t]+/bin/false|blacklist[ \t]+(?:{_NAMES}))\b.*\n?",
    re.MULTILINE,
)


def modules(config: NodeConfig) -> Iterator[Item]:
    for_ipv6 = ("ip6_tables",) if config.ipv6_dual_stack_enabled else ()
    for name in ("br_netfilter", "nf_conntrack", *for_ipv6):
        yield File(f"/etc/modules-load.d/{name}.conf", f"{name}\n", code=ExitCode.MODPROBE)
        yield Module(name)


def module_denial(facts: Facts) -> Iterator[Item]:
    if not facts.distro.deny_vulnerable_modules:
        return
    if _is_fixed(facts):
        yield Action(
            "allow-modules",
            f"allow the modules {', '.join(_VULNERABLE)}, which this kernel has fixed",
            _lift_denials,
            lambda host: not _denying_files(host),
            code=ExitCode.MODPROBE,
        )
        return
    for name in _VULNERABLE:
        rules = (f"install {name} /bin/false", f"blacklist {name}")
        yield conf_file(f"/etc/modprobe.d/disable-{name}.conf", rules)
        yield Module(name, loaded=False, retry=ONCE, on_failure=OnFailure.WARN)


def _is_fixed(facts: Facts) -> bool:
    if facts.os_version >= _FIRST_UNAFFECTED_RELEASE:
        return True
    if not (
        parts := re.fullmatch(r"(\d+)\.(\d+)\.(\d+)-(\d+)-([a-z]+)(-fde|-fips)?", facts.kernel)
    ):
        return False
    first_fixed = _FIRST_FIXED.get((facts.os_version, parts[5]))
    return first_fixed is not None and tuple(map(int, parts.groups()[:4])) >= first_fixed


def _denying_files(host: Host) -> list[str]:
    paths = host.files.glob("/etc/modprobe.d/*.conf")
    return [path for path in paths if _DENIAL.search(host.files.text(path))]


def _lift_denials(host: Host) -> None:
    """An image that was built on an older kernel has them among its other rules."""
    for path in _denying_files(host):
        host.files.write(path, _DENIAL.sub("", host.files.text(path)))
