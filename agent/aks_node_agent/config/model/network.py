"""The node's own networking: CNI, proxy, search domain and local DNS."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

from aks_node_agent.config.model.option import NO_ENTRIES, NOT_NEGATIVE, Form, option
from aks_node_agent.config.secret import Base64, Secret


class NetworkPlugin(Enum):
    UNSPECIFIED = 0
    NONE = 1
    AZURE = 2
    KUBENET = 3


class NetworkPolicy(Enum):
    UNSPECIFIED = 0
    NONE = 1
    AZURE = 2
    CALICO = 3


@dataclass(frozen=True)
class NetworkConfig:
    network_plugin: NetworkPlugin = option(
        NetworkPlugin.UNSPECIFIED, "The CNI plugin.", "NETWORK_PLUGIN"
    )
    network_policy: NetworkPolicy = option(
        NetworkPolicy.UNSPECIFIED, "The network policy engine.", "NETWORK_POLICY"
    )
    vnet_cni_plugins_url: str = option(
        "", "The Azure CNI archive.", "VNET_CNI_PLUGINS_URL", form=Form.SOURCE
    )
    cni_plugins_url: str = option(
        "", "The reference CNI plugins' archive.", "CNI_PLUGINS_URL", form=Form.SOURCE
    )
    standard_secondary_nic_count: int = option(
        0, "How many further NICs to configure.", "STANDARD_SECONDARY_NIC_COUNT", between=(0, 64)
    )


@dataclass(frozen=True)
class HttpProxyConfig:
    http_proxy: str = option("", "The proxy for http.", "HTTP_PROXY_URLS", form=Form.PROXY)
    https_proxy: str = option("", "The proxy for https.", "HTTPS_PROXY_URLS", form=Form.PROXY)
    no_proxy_entries: tuple[str, ...] = option(
        (), "Names, addresses and CIDRs that bypass the proxy.", "NO_PROXY_URLS", form=Form.WORD
    )
    proxy_trusted_ca: Base64 = option(
        Base64(),
        "The CA of a proxy that opens TLS.",
        "HTTP_PROXY_TRUSTED_CA",
        form=Form.CERTIFICATES,
    )


@dataclass(frozen=True)
class CustomSearchDomainConfig:
    domain_name: str = option(
        "", "The DNS search domain and realm.", "CUSTOM_SEARCH_DOMAIN_NAME", form=Form.HOST
    )
    realm_user: str = option("", "The user who joins the realm.", "CUSTOM_SEARCH_REALM_USER")
    realm_password: Secret = option(
        Secret(), "That user's password.", "CUSTOM_SEARCH_REALM_PASSWORD"
    )


@dataclass(frozen=True)
class ImdsRestrictionConfig:
    enable_imds_restriction: bool = option(
        False, "Keep pods away from IMDS.", "ENABLE_IMDS_RESTRICTION"
    )
    insert_imds_restriction_rule_to_mangle_table: bool = option(
        False,
        "Put that rule in the mangle table, not in filter.",
        "INSERT_IMDS_RESTRICTION_RULE_TO_MANGLE_TABLE",
    )


@dataclass(frozen=True)
class LocalDnsHealthCheck:
    duration: str | None = option(None, "The time between checks.", form=Form.DURATION)
    no_rec: bool | None = option(None, "Ask without recursion.")
    domain: str | None = option(None, "The name to ask for.", form=Form.WORD)


@dataclass(frozen=True)
class LocalDnsOverrides:
    query_logging: str = option("", "What to log.", one_of=("Error", "Log"))
    protocol: str = option("", "How to reach the upstream.", one_of=("PreferUDP", "ForceTCP"))
    forward_destination: str = option(
        "", "Which upstream to ask.", one_of=("ClusterCoreDNS", "VnetDNS")
    )
    forward_policy: str = option(
        "", "How to pick among upstreams.", one_of=("Sequential", "RoundRobin", "Random")
    )
    max_concurrent: int | None = option(None, "The most queries in flight.", between=NOT_NEGATIVE)
    cache_duration_in_seconds: int | None = option(
        None, "How long answers are kept.", between=NOT_NEGATIVE
    )
    serve_stale_duration_in_seconds: int | None = option(
        None, "How long an expired answer may be served.", between=NOT_NEGATIVE
    )
    serve_stale: str = option(
        "", "When an expired answer is served.", one_of=("Verify", "Immediate", "Disable")
    )
    failfast_all_unhealthy_upstreams: bool | None = option(
        None, "Fail at once when no upstream is healthy."
    )
    health_check: LocalDnsHealthCheck = option(LocalDnsHealthCheck(), "How upstreams are checked.")


@dataclass(frozen=True)
class LocalDnsProfile:
    enable_local_dns: bool = option(
        False, "Run the node-local DNS cache.", "SHOULD_ENABLE_LOCALDNS"
    )
    cpu_limit_in_milli_cores: int | None = option(
        None, "Its CPU limit. Default, and for 0: 2000.", "LOCALDNS_CPU_LIMIT", between=NOT_NEGATIVE
    )
    memory_limit_in_mb: int | None = option(
        None,
        "Its memory limit. Default, and for 0: 128.",
        "LOCALDNS_MEMORY_LIMIT",
        between=NOT_NEGATIVE,
    )
    vnet_dns_overrides: Mapping[str, LocalDnsOverrides] = option(
        NO_ENTRIES, "Zones for the node's own queries, by domain."
    )
    kube_dns_overrides: Mapping[str, LocalDnsOverrides] = option(
        NO_ENTRIES, "Zones for pods' queries, by domain."
    )
    enable_hosts_plugin: bool = option(
        False, "Answer the critical names from a hosts file.", "SHOULD_ENABLE_HOSTS_PLUGIN"
    )
    critical_fqdns: tuple[str, ...] = option(
        (), "The names in that file.", "LOCALDNS_CRITICAL_FQDNS", form=Form.HOST
    )
    hosts_plugin_refresh_interval_in_seconds: int | None = option(
        None,
        "How often that file is refreshed.",
        "LOCALDNS_HOSTS_PLUGIN_REFRESH_INTERVAL_IN_SECONDS",
    )
