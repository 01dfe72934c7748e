"""Steps for the node-local DNS cache and its exporter, and the rendering of its Corefile.

The image has its units and scripts; the payload configures them.
"""

import re
import shlex
from collections.abc import Iterable, Iterator

from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.config.model.node import NodeConfig
from aks_node_agent.config.model.system import LocalDnsOverrides, LocalDnsProfile
from aks_node_agent.config.secret import encode_base64
from aks_node_agent.engine.actions import RunIfNeeded
from aks_node_agent.engine.files import File
from aks_node_agent.engine.step import OnFailure, PlanItem, Warn
from aks_node_agent.engine.units import (
    END_OF_RUN,
    UNIT_DIRECTORY,
    Unit,
    drop_in,
    files_of,
    unit_file,
)
from aks_node_agent.host.facts import Facts
from aks_node_agent.phases.cluster import AZURE_DNS
from aks_node_agent.phases.os.shared import AKS_DIRECTORY, conf_file, require_on_image

_UNIT = "localdns.service"
_HOSTS_TIMER = "aks-localdns-hosts-setup.timer"
_EXPORTER = "localdns-exporter.socket"
_DIRECTORY = f"{AKS_DIRECTORY}/localdns"
_SHORTEST_REFRESH = 5
# The image orders localdns before containerd, so the two can be queued together.
_CONTAINERD = "unit:containerd.service"

HOSTS_FILE = "/etc/localdns/hosts"

_NODE_LISTENER = "169.254.10.10"
POD_LISTENER = "169.254.10.11"
_CLUSTER_DNS = "10.0.0.10"
_LOGGING = {"Error": "errors", "Log": "log"}
_PROTOCOLS = {"ForceTCP": "force_tcp", "PreferUDP": "prefer_udp"}
_POLICIES = {"RoundRobin": "round_robin", "Random": "random"}


def local_dns(config: NodeConfig, facts: Facts) -> Iterator[PlanItem]:
    profile = config.local_dns_profile
    if not profile.enable_local_dns:
        return
    # kubelet sends every pod to this cache, so a node without it would have no DNS.
    needed = (f"{UNIT_DIRECTORY}/{_UNIT}", f"{_DIRECTORY}/localdns.sh")
    yield require_on_image("localdns", needed, ExitCode.LOCALDNS)
    plain, with_hosts = _corefiles(config)
    use_hosts = profile.enable_hosts_plugin
    if use_hosts and (lacking := _hosts_plugin_lacks(profile, with_hosts, facts)):
        yield Warn(f"enable_hosts_plugin has no effect without {lacking}")
        use_hosts = False
    variables = {
        "LOCALDNS_BASE64_ENCODED_COREFILE": encode_base64(plain),
        "LOCALDNS_COREFILE_BASE": encode_base64(plain),
        "LOCALDNS_COREFILE_WITH_HOSTS": encode_base64(with_hosts),
        "SHOULD_ENABLE_HOSTS_PLUGIN": str(use_hosts).lower(),
        "LOCALDNS_CRITICAL_FQDNS": ",".join(profile.critical_fqdns),
    }
    lines = (f"{name}={shlex.quote(value)}" for name, value in variables.items())
    files = (
        conf_file("/etc/localdns/environment", lines),
        # The image's script rewrites this at each start, with the variant that is chosen here.
        File(f"{_DIRECTORY}/localdns.corefile", with_hosts if use_hosts else plain),
        _slice(profile),
    )
    yield from files
    if use_hosts:
        yield from _hosts_refresh(profile)
    yield Unit(
        _UNIT,
        triggered_by=tuple(file.key for file in files),
        needed_by=_CONTAINERD,
        code=ExitCode.LOCALDNS,
    )


def _corefiles(config: NodeConfig) -> tuple[bytes, bytes]:
    carried = config.carried
    if plain := carried.localdns_corefile_base or carried.localdns_generated_corefile:
        return plain.decoded(), carried.localdns_corefile_with_hosts.decoded()
    return corefile(config, with_hosts=False).encode(), corefile(config, with_hosts=True).encode()


def _hosts_plugin_lacks(profile: LocalDnsProfile, with_hosts: bytes, facts: Facts) -> str:
    needs = {
        "critical_fqdns": profile.critical_fqdns,
        "LOCALDNS_COREFILE_WITH_HOSTS": with_hosts,
        f"{_HOSTS_TIMER} on the image": facts.image_has_unit(_HOSTS_TIMER),
    }
    return " and ".join(name for name, there in needs.items() if not there)


def _slice(profile: LocalDnsProfile) -> File:
    return unit_file(
        "localdns.slice",
        {
            "Unit": {
                "Description": "Limits of the node-local DNS cache",
                "DefaultDependencies": "no",
                "Before": "slices.target",
            },
            "Slice": {
                "MemoryMax": f"{profile.memory_limit_in_mb or 128}M",
                "CPUQuota": f"{(profile.cpu_limit_in_milli_cores or 2000) / 10:.1f}%",
            },
        },
    )


def _hosts_refresh(profile: LocalDnsProfile) -> Iterator[PlanItem]:
    yield RunIfNeeded(
        "localdns-hosts",
        f"create {HOSTS_FILE}",
        lambda host: host.files.write(HOSTS_FILE, ""),
        lambda host: host.files.exists(HOSTS_FILE),
    )
    if seconds := profile.hosts_plugin_refresh_interval_in_seconds:
        if seconds < _SHORTEST_REFRESH:
            yield Warn(f"localdns refreshes its hosts every {_SHORTEST_REFRESH} s, not {seconds}")
        timer = {"OnUnitActiveSec": f"{max(seconds, _SHORTEST_REFRESH)}s", "AccuracySec": "1s"}
        # The empty value drops the image's own times, the one after boot among them.
        times = {"OnActiveSec": ["", "0"], **timer}
        yield drop_in(_HOSTS_TIMER, "10-refresh-interval.conf", {"Timer": times})
    yield Unit(
        _HOSTS_TIMER,
        wait=False,
        triggered_by=files_of(_HOSTS_TIMER),
        needed_by=_CONTAINERD,
        on_failure=OnFailure.WARN,
    )


def _exports(config: NodeConfig, facts: Facts) -> bool:
    return config.local_dns_profile.enable_local_dns and facts.image_has_unit(_EXPORTER)


def localdns_labels(config: NodeConfig, facts: Facts) -> dict[str, str]:
    return {"kubernetes.azure.com/localdns-exporter": "enabled"} if _exports(config, facts) else {}


def localdns_exporter(config: NodeConfig, facts: Facts) -> Iterator[PlanItem]:
    if not _exports(config, facts):
        return
    if facts.instance and facts.instance.nics and (addresses := facts.instance.nics[0].ipv4):
        listen = {"ListenStream": ["", f"{addresses[0]}:9353"]}
        yield drop_in(_EXPORTER, "10-listen-address.conf", {"Socket": listen})
    yield Unit(
        _EXPORTER,
        wait=False,
        triggered_by=files_of(_EXPORTER),
        needed_by=END_OF_RUN,
        on_failure=OnFailure.WARN,
    )


def cluster_dns(config: NodeConfig) -> str:
    return config.cluster_config.cluster_network_config.core_dns_service_ip or _CLUSTER_DNS


def corefile(config: NodeConfig, *, with_hosts: bool) -> str:
    profile = config.local_dns_profile
    lines = _block(
        "health-check.localdns.local:53", [f"bind {_NODE_LISTENER} {POD_LISTENER}", "whoami"]
    )
    # CoreDNS refuses a name outside its zones, so each listener needs the root.
    to_cluster = LocalDnsOverrides(forward_destination="ClusterCoreDNS")
    zones = {
        _NODE_LISTENER: {".": LocalDnsOverrides(), **profile.vnet_dns_overrides},
        POD_LISTENER: {".": to_cluster, **profile.kube_dns_overrides},
    }
    for address, overrides in zones.items():
        for domain, zone in sorted(overrides.items()):
            upstream = cluster_dns(config) if _asks_cluster(address, domain, zone) else AZURE_DNS
            directives = _zone(address, domain, zone, upstream, with_hosts)
            lines += _block(f"{_domain(domain)}:53", directives)
    return "".join(f"{line}\n" for line in lines)


def _asks_cluster(address: str, domain: str, zone: LocalDnsOverrides) -> bool:
    if (address, domain) == (_NODE_LISTENER, "."):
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
    yield "nsid localdns" if address == _NODE_LISTENER else "nsid localdns-pod"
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
    """Return the name, or raise if it is not a plain domain name: a Corefile cannot escape it."""
    if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
        raise Failure(f"local_dns_profile: {name!r} is not a domain name", ExitCode.BAD_INPUT)
    return name
