"""The node-local DNS cache. The image has its units and scripts; the payload configures them."""

import shlex
from collections.abc import Iterator

from aks_node_agent.config.failure import ExitCode
from aks_node_agent.config.model import LocalDnsProfile, NodeConfig
from aks_node_agent.config.secret import encode_base64
from aks_node_agent.engine.outline import Item, Warn
from aks_node_agent.engine.step import OnFailure
from aks_node_agent.host.facts import Facts
from aks_node_agent.phases.os.corefile import HOSTS_FILE, corefile
from aks_node_agent.phases.os.shared import AKS_DIRECTORY, conf_file, image_holds
from aks_node_agent.steps.action import Action
from aks_node_agent.steps.file import File
from aks_node_agent.steps.unit import Unit, files_of
from aks_node_agent.steps.unit_file import UNIT_DIRECTORY, drop_in, unit_file

_UNIT = "localdns.service"
_HOSTS_TIMER = "aks-localdns-hosts-setup.timer"
_EXPORTER = "localdns-exporter.socket"
_DIRECTORY = f"{AKS_DIRECTORY}/localdns"
_SHORTEST_REFRESH = 5


def localdns(config: NodeConfig, facts: Facts) -> Iterator[Item]:
    profile = config.local_dns_profile
    if not profile.enable_local_dns:
        return
    # kubelet sends every pod to this cache, so a node without it would have no DNS.
    needed = (f"{UNIT_DIRECTORY}/{_UNIT}", f"{_DIRECTORY}/localdns.sh")
    yield image_holds("localdns", needed, ExitCode.LOCALDNS)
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
    yield Unit(_UNIT, follows=tuple(file.key for file in files), code=ExitCode.LOCALDNS)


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


def _hosts_refresh(profile: LocalDnsProfile) -> Iterator[Item]:
    yield Action(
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
    yield Unit(_HOSTS_TIMER, wait=False, follows=files_of(_HOSTS_TIMER), on_failure=OnFailure.WARN)


def _exports(config: NodeConfig, facts: Facts) -> bool:
    return config.local_dns_profile.enable_local_dns and facts.image_has_unit(_EXPORTER)


def node_labels(config: NodeConfig, facts: Facts) -> dict[str, str]:
    return {"kubernetes.azure.com/localdns-exporter": "enabled"} if _exports(config, facts) else {}


def localdns_exporter(config: NodeConfig, facts: Facts) -> Iterator[Item]:
    if not _exports(config, facts):
        return
    if facts.instance and facts.instance.nics and (addresses := facts.instance.nics[0].ipv4):
        listen = {"ListenStream": ["", f"{addresses[0]}:9353"]}
        yield drop_in(_EXPORTER, "10-listen-address.conf", {"Socket": listen})
    yield Unit(_EXPORTER, wait=False, follows=files_of(_EXPORTER), on_failure=OnFailure.WARN)
