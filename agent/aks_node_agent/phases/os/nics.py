"""IPv6 on the primary NIC, and the NICs after it."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.config.model import NodeConfig
from aks_node_agent.engine.outline import Item, Warn
from aks_node_agent.engine.retry import LOCAL
from aks_node_agent.engine.step import OnFailure
from aks_node_agent.host.facts import Facts
from aks_node_agent.host.machine import Host
from aks_node_agent.phases.os.shared import vm_id
from aks_node_agent.steps.action import Action, Check
from aks_node_agent.steps.file import File
from aks_node_agent.steps.once import Once
from aks_node_agent.steps.unit_file import unit_text

if TYPE_CHECKING:
    from aks_node_agent.host.imds import Nic

_NETWORKD = "/etc/systemd/network"
_NETPLAN = "/usr/sbin/netplan"


def nics(config: NodeConfig, facts: Facts) -> Iterator[Item]:
    if config.ipv6_dual_stack_enabled:
        yield from _dual_stack(facts)
    yield _reload("dual-stack", ExitCode.UNIT_START)
    if config.pre_provision_only:
        return
    yield Once(
        "udev-nics",
        "apply udev's rules to the NICs",
        _apply_udev_rules,
        (vm_id(facts),),
        on_failure=OnFailure.WARN,
    )
    yield from _secondary_nics(config.network_config.standard_secondary_nic_count, facts)
    yield _reload("secondary-nic", ExitCode.SECONDARY_NIC)


def _dual_stack(facts: Facts) -> Iterator[Item]:
    name = facts.distro.primary_network

    def probe(host: Host) -> None:
        if not any(host.files.exists(f"{top}/systemd/network/{name}") for top in ("/etc", "/run")):
            raise Failure(f"DHCPv6 is not turned on: this image has no {name} for eth0")

    # With forwarding on, networkd heeds router advertisements only when told to.
    settings = unit_text({"Network": {"DHCP": "yes", "IPv6AcceptRA": "yes"}})
    yield File(f"{_NETWORKD}/{name}.d/50-dual-stack.conf", settings)
    yield Check("primary network", probe, on_failure=OnFailure.WARN)


def _apply_udev_rules(host: Host) -> None:
    """Custom data may have added rules, for accelerated networking, after the NICs appeared."""
    host.run("udevadm", "control", "--reload")
    host.run("udevadm", "trigger", "--subsystem-match=net", "--action=add", "--settle", timeout=20)


def _secondary_nics(count: int, facts: Facts) -> Iterator[Item]:
    if not count:
        return
    if not facts.instance:
        yield Warn("standard_secondary_nic_count has no effect without IMDS, which lists the NICs")
        return
    found = facts.instance.nics[1:]
    if len(found) < count:
        yield Warn(f"standard_secondary_nic_count is {count}, but IMDS lists {len(found)}")
    describe = _for_netplan if facts.exists(_NETPLAN) else _for_networkd
    for index, nic in enumerate(found, start=1):
        yield describe(f"secondary-nic-{index}", nic, facts.distro.nic_metric + 100 * index)


def _for_netplan(name: str, nic: "Nic", metric: int) -> File:
    settings: dict[str, object] = {"match": {"macaddress": nic.mac}}
    for dhcp in ("dhcp4", "dhcp6") if nic.ipv6 else ("dhcp4",):
        settings |= {dhcp: True, f"{dhcp}-overrides": {"route-metric": metric, "use-dns": False}}
    # JSON is YAML, and it quotes a MAC address that YAML would read as a number.
    text = json.dumps({"network": {"version": 2, "ethernets": {name: settings}}}, indent=2)
    return File(f"/etc/netplan/60-{name}.yaml", f"{text}\n", 0o600, code=ExitCode.SECONDARY_NIC)


def _for_networkd(name: str, nic: "Nic", metric: int) -> File:
    no_dns = {"UseDNS": "no", "UseDomains": "no"}
    sections = {
        "Match": {"MACAddress": nic.mac},
        "Network": {"DHCP": "yes", "IPv6AcceptRA": "yes"} if nic.ipv6 else {"DHCP": "ipv4"},
        "DHCPv4": {"RouteMetric": str(metric), **no_dns, "SendRelease": "no"},
    }
    if nic.ipv6:
        sections |= {"DHCPv6": no_dns, "IPv6AcceptRA": {"RouteMetric": str(metric), **no_dns}}
    path = f"{_NETWORKD}/10-{name}.network"
    return File(path, unit_text(sections), code=ExitCode.SECONDARY_NIC)


def _reload(subject: str, code: ExitCode) -> Action:
    def reload(host: Host) -> None:
        if host.files.exists(_NETPLAN):
            host.run("netplan", "generate")
        # Unlike `netplan apply`, this leaves alone the links whose files are as they were.
        host.run("networkctl", "reload")

    follows = (f"file:/etc/*-{subject}*",)
    return Action(
        subject, "reload systemd-networkd", reload, follows=follows, code=code, retry=LOCAL
    )
