"""Kernel settings, the node's networking, and options that need one another."""

import contextlib
import re
from collections.abc import Iterator

from aks_node_agent.config.model import NetworkPlugin, NetworkPolicy, NodeConfig
from aks_node_agent.config.model.views import parse_sysctls
from aks_node_agent.payload.findings import Finding, error, quoted, warning
from aks_node_agent.payload.validation.forms import has_control_characters, is_host

_LINUX = "custom_linux_os_config"
_PORT_RANGE = re.compile(r" *([0-9]{1,5}) +([0-9]{1,5}) *")
_SYSCTL_KEY = re.compile(r"[A-Za-z0-9_-]+(?:[./][A-Za-z0-9_*:@-]+)+")
_ACCOUNT = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*\$?")
_FEATURE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def check(config: NodeConfig) -> Iterator[Finding]:
    yield from _check_kernel(config)
    yield from _check_names(config)
    yield from _check_companions(config)


def _check_kernel(config: NodeConfig) -> Iterator[Finding]:
    if ports := config.custom_linux_os_config.sysctl_config.net_ipv4_ip_local_port_range:
        match = _PORT_RANGE.fullmatch(ports)
        if not (match and 1024 <= int(match[1]) <= int(match[2]) <= 65535):
            path = f"{_LINUX}.sysctl_config.net_ipv4_ip_local_port_range"
            hint = "Write the first and last port, from 1024 to 65535, like `32768 60999`."
            yield error(path, "sysctl", "is not a range of ports", hint)
    with contextlib.suppress(ValueError):  # Bad base64 has a finding already.
        for key, value in parse_sysctls(config.carried.sysctl_content.text()).items():
            unprintable = has_control_characters(value.replace("\t", " "))
            if unprintable or not value or not _SYSCTL_KEY.fullmatch(key):
                message = f"the line of {quoted(key)} does not set a kernel parameter"
                yield error("carried.sysctl_content", "sysctl", message, "Write key=value.")


def _check_names(config: NodeConfig) -> Iterator[Finding]:
    if config.linux_admin_username and not _ACCOUNT.fullmatch(config.linux_admin_username):
        hint = "Use letters, digits, _, . and -."
        yield error("linux_admin_username", "form", "is not an account's name", hint)
    for name in config.enabled_features:
        if not _FEATURE.fullmatch(name):
            path = f"enabled_features[{name!r}]"
            yield warning(path, "form", "is not a feature's name", "Use letters, digits and _.")
    for field in ("vnet_dns_overrides", "kube_dns_overrides"):
        for zone in getattr(config.local_dns_profile, field):
            if zone != "." and not is_host(zone):
                path = f"local_dns_profile.{field}[{zone!r}]"
                yield error(path, "form", "is not a DNS zone", "Write a domain, or . for all.")


def _check_companions(config: NodeConfig) -> Iterator[Finding]:
    linux, proxy = config.custom_linux_os_config, config.http_proxy_config
    if linux.enable_swap_config and linux.swap_file_size == 0:
        yield _needs(f"{_LINUX}.enable_swap_config", "swap_file_size")
    if linux.swap_file_size > 0 and not linux.enable_swap_config:
        yield _needs(f"{_LINUX}.swap_file_size", "enable_swap_config")
    if proxy.proxy_trusted_ca and not (proxy.http_proxy or proxy.https_proxy):
        yield _needs("http_proxy_config.proxy_trusted_ca", "http_proxy or https_proxy")
    realm = vars(config.custom_search_domain_config)
    if any(realm.values()) and not all(realm.values()):
        missing = " and ".join(name for name, value in realm.items() if not value)
        yield _needs("custom_search_domain_config", missing)
    dns = config.local_dns_profile
    if dns.enable_hosts_plugin and not dns.enable_local_dns:
        yield _needs("local_dns_profile.enable_hosts_plugin", "enable_local_dns")
    plugin, policy = config.network_config.network_plugin, config.network_config.network_policy
    if plugin is NetworkPlugin.KUBENET and policy is NetworkPolicy.AZURE:
        message = "Azure network policy does not work with kubenet"
        yield warning("network_config.network_policy", "contradiction", message, "Use Calico.")


def _needs(path: str, companion: str) -> Finding:
    return warning(path, "no-effect", f"has no effect without {companion}")
