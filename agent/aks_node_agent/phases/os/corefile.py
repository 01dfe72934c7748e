"""The Corefile of the node-local DNS cache."""

import re
from collections.abc import Iterable, Iterator

from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.config.model import LocalDnsOverrides, NodeConfig
from aks_node_agent.phases.cluster import AZURE_DNS

HOSTS_FILE = "/etc/localdns/hosts"

_FOR_NODE = "169.254.10.10"
_FOR_PODS = "169.254.10.11"
_CLUSTER_DNS = "10.0.0.10"
_LOGGING = {"Error": "errors", "Log": "log"}
_PROTOCOLS = {"ForceTCP": "force_tcp", "PreferUDP": "prefer_udp"}
_POLICIES = {"RoundRobin": "round_robin", "Random": "random"}


def corefile(config: NodeConfig, *, with_hosts: bool) -> str:
    profile = config.local_dns_profile
    cluster_dns = config.cluster_config.cluster_network_config.core_dns_service_ip or _CLUSTER_DNS
    lines = _block("health-check.localdns.local:53", [f"bind {_FOR_NODE} {_FOR_PODS}", "whoami"])
    zones = {_FOR_NODE: profile.vnet_dns_overrides, _FOR_PODS: profile.kube_dns_overrides}
    for address, overrides in zones.items():
        for domain, zone in sorted(overrides.items()):
            upstream = cluster_dns if _asks_cluster(address, domain, zone) else AZURE_DNS
            directives = _zone(address, domain, zone, upstream, with_hosts)
            lines += _block(f"{_domain(domain)}:53", directives)
    return "".join(f"{line}\n" for line in lines)


def _asks_cluster(address: str, domain: str, zone: LocalDnsOverrides) -> bool:
    if (address, domain) == (_FOR_NODE, "."):
        return False  # The cluster's DNS forwards to this zone, so that would be a loop.
    return domain.endswith("cluster.local") or zone.forward_destination == "ClusterCoreDNS"


def _zone(
    address: str, domain: str, zone: LocalDnsOverrides, upstream: str, with_hosts: bool
) -> Iterator[str]:
    if zone.query_logging in _LOGGING:
        yield _LOGGING[zone.query_logging]
    yield f"bind {address}"
    if domain == "." and with_hosts:
        yield from _block(f"hosts {HOSTS_FILE}", ["ttl 5", "reload 5s", "fallthrough"])
    yield from _block(f"forward . {upstream}", _forwarding(zone))
    yield f"ready {address}:8181"
    seconds = zone.cache_duration_in_seconds
    yield from _block(f"cache {seconds}" if seconds else "cache", _caching(zone))
    yield "loop"
    yield "nsid localdns" if address == _FOR_NODE else "nsid localdns-pod"
    yield "prometheus :9253"
    if domain == ".":
        # Names that only a search list produces, and that no upstream could know.
        too_deep = r'match "^(?:[^.]+\.){4,}internal\.cloudapp\.net\.$"'
        nothing = "rcode NXDOMAIN"
        yield from _block(
            "template ANY ANY internal.cloudapp.net", [too_deep, nothing, "fallthrough"]
        )
        yield from _block("template ANY ANY reddog.microsoft.com", [nothing])


def _forwarding(zone: LocalDnsOverrides) -> Iterator[str]:
    if zone.protocol in _PROTOCOLS:
        yield _PROTOCOLS[zone.protocol]
    yield f"policy {_POLICIES.get(zone.forward_policy, 'sequential')}"
    if zone.max_concurrent is not None:
        yield f"max_concurrent {zone.max_concurrent}"
    check = zone.health_check
    if check.duration or check.no_rec or check.domain:
        recursion = " no_rec" if check.no_rec else ""
        name = f" domain {_domain(check.domain)}" if check.domain else ""
        yield f"health_check {check.duration or '500ms'}{recursion}{name}"
    if zone.failfast_all_unhealthy_upstreams:
        yield "failfast_all_unhealthy_upstreams"


def _caching(zone: LocalDnsOverrides) -> Iterator[str]:
    yield from ("success 9984", "denial 9984")
    if zone.serve_stale in ("Verify", "Immediate"):
        seconds = zone.serve_stale_duration_in_seconds
        yield f"serve_stale {3600 if seconds is None else seconds}s {zone.serve_stale.lower()}"
    yield "servfail 0"


def _block(heading: str, lines: Iterable[str]) -> list[str]:
    return [f"{heading} {{", *(f"    {line}" for line in lines), "}"]


def _domain(name: str) -> str:
    """A Corefile has no quoting that would keep any other character from meaning something."""
    if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
        raise Failure(f"local_dns_profile: {name!r} is not a domain name", ExitCode.BAD_INPUT)
    return name
