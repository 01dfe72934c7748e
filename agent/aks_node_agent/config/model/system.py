"""The operating system's part of the payload: kernel tuning, CNI, proxy and DNS."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

from aks_node_agent.config.model.option import NO_ENTRIES, NOT_NEGATIVE, Form, option
from aks_node_agent.config.secret import Base64, Secret

CONTAINERD_OPEN_FILES = 1048576


def _count(meaning: str, key: str) -> int | None:
    return option(None, meaning, key=key, between=NOT_NEGATIVE)


@dataclass(frozen=True)
class SysctlConfig:
    net_core_somaxconn: int | None = _count(
        "The listen backlog. Default: 16384.", "net.core.somaxconn"
    )
    net_core_netdev_max_backlog: int | None = _count(
        "Packets queued per CPU on input.", "net.core.netdev_max_backlog"
    )
    net_core_rmem_default: int | None = _count(
        "A socket's receive buffer, in bytes.", "net.core.rmem_default"
    )
    net_core_rmem_max: int | None = _count("The largest receive buffer.", "net.core.rmem_max")
    net_core_wmem_default: int | None = _count(
        "A socket's send buffer, in bytes.", "net.core.wmem_default"
    )
    net_core_wmem_max: int | None = _count("The largest send buffer.", "net.core.wmem_max")
    net_core_optmem_max: int | None = _count("The largest ancillary buffer.", "net.core.optmem_max")
    net_ipv4_tcp_max_syn_backlog: int | None = _count(
        "Half-open connections. Default: 16384.", "net.ipv4.tcp_max_syn_backlog"
    )
    net_ipv4_tcp_max_tw_buckets: int | None = _count(
        "Sockets in TIME_WAIT.", "net.ipv4.tcp_max_tw_buckets"
    )
    net_ipv4_tcp_fin_timeout: int | None = _count(
        "Seconds in FIN_WAIT_2.", "net.ipv4.tcp_fin_timeout"
    )
    net_ipv4_tcp_keepalive_time: int | None = _count(
        "Idle seconds before the first probe.", "net.ipv4.tcp_keepalive_time"
    )
    net_ipv4_tcp_keepalive_probes: int | None = _count(
        "Probes before a connection is dropped.", "net.ipv4.tcp_keepalive_probes"
    )
    net_ipv4_tcpkeepalive_intvl: int | None = option(
        None, "Seconds between probes.", key="net.ipv4.tcp_keepalive_intvl", between=NOT_NEGATIVE
    )
    net_ipv4_tcp_tw_reuse: bool | None = option(
        None, "Reuse sockets in TIME_WAIT.", key="net.ipv4.tcp_tw_reuse"
    )
    net_ipv4_ip_local_port_range: str | None = option(
        None, "The first and last local port: `32768 60999`.", key="net.ipv4.ip_local_port_range"
    )
    net_ipv4_neigh_default_gc_thresh1: int | None = _count(
        "ARP entries always kept. Default: 4096.", "net.ipv4.neigh.default.gc_thresh1"
    )
    net_ipv4_neigh_default_gc_thresh2: int | None = _count(
        "The soft limit of ARP entries. Default: 8192.", "net.ipv4.neigh.default.gc_thresh2"
    )
    net_ipv4_neigh_default_gc_thresh3: int | None = _count(
        "The hard limit of ARP entries. Default: 16384.", "net.ipv4.neigh.default.gc_thresh3"
    )
    net_netfilter_nf_conntrack_max: int | None = _count(
        "Tracked connections.", "net.netfilter.nf_conntrack_max"
    )
    net_netfilter_nf_conntrack_buckets: int | None = _count(
        "The size of the conntrack hash table.", "net.netfilter.nf_conntrack_buckets"
    )
    fs_inotify_max_user_watches: int | None = _count(
        "inotify watches per user.", "fs.inotify.max_user_watches"
    )
    fs_file_max: int | None = _count("Open files on the machine.", "fs.file-max")
    fs_aio_max_nr: int | None = _count("Asynchronous I/O requests.", "fs.aio-max-nr")
    fs_nr_open: int | None = _count("Open files per process.", "fs.nr_open")
    kernel_threads_max: int | None = _count("Threads on the machine.", "kernel.threads-max")
    vm_max_map_count: int | None = _count("Memory mappings per process.", "vm.max_map_count")
    vm_swappiness: int | None = option(
        None, "How readily memory is swapped.", key="vm.swappiness", between=(0, 200)
    )
    vm_vfs_cache_pressure: int | None = _count(
        "How readily inode caches are dropped.", "vm.vfs_cache_pressure"
    )


@dataclass(frozen=True)
class UlimitConfig:
    no_file: str | None = option(None, "containerd's `LimitNOFILE`.", form=Form.LIMIT)
    max_locked_memory: str | None = option(None, "containerd's `LimitMEMLOCK`.", form=Form.LIMIT)


@dataclass(frozen=True)
class CustomLinuxOsConfig:
    sysctl_config: SysctlConfig = option(SysctlConfig(), "Kernel parameters.", "SYSCTL_CONTENT")
    ulimit_config: UlimitConfig = option(
        UlimitConfig(), "Limits that containers inherit.", "CONTAINERD_ULIMITS"
    )
    enable_swap_config: bool = option(False, "Make a swap file.", "SHOULD_CONFIG_SWAP_FILE")
    swap_file_size: int = option(
        0, "The swap file's size, in units of 1000 KiB.", "SWAP_FILE_SIZE_MB", between=NOT_NEGATIVE
    )
    transparent_hugepage_support: str = option(
        "",
        "When transparent huge pages are used.",
        "THP_ENABLED",
        form=Form.CHOICE,
        one_of=("always", "madvise", "never"),
    )
    transparent_defrag: str = option(
        "",
        "When memory is compacted for huge pages.",
        "THP_DEFRAG",
        form=Form.CHOICE,
        one_of=("always", "defer", "defer+madvise", "madvise", "never"),
    )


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
        (), "Names, addresses and CIDRs that bypass the proxy.", "NO_PROXY_URLS", form=Form.BYPASS
    )
    proxy_trusted_ca: Base64 = option(
        Base64(),
        "The CA of a proxy that intercepts TLS.",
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
        Secret(), "The realm user's password.", "CUSTOM_SEARCH_REALM_PASSWORD"
    )


@dataclass(frozen=True)
class ImdsRestrictionConfig:
    enable_imds_restriction: bool = option(
        False, "Keep pods away from IMDS.", "ENABLE_IMDS_RESTRICTION"
    )
    insert_imds_restriction_rule_to_mangle_table: bool = option(
        False,
        "Put the IMDS rule in the mangle table instead of the filter table.",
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
        None,
        "The cache's CPU limit. Absent or 0 means 2000.",
        "LOCALDNS_CPU_LIMIT",
        between=NOT_NEGATIVE,
    )
    memory_limit_in_mb: int | None = option(
        None,
        "The cache's memory limit. Absent or 0 means 128.",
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
        (), "The names in the hosts file.", "LOCALDNS_CRITICAL_FQDNS", form=Form.HOST
    )
    hosts_plugin_refresh_interval_in_seconds: int | None = option(
        None,
        "How often the hosts file is refreshed.",
        "LOCALDNS_HOSTS_PLUGIN_REFRESH_INTERVAL_IN_SECONDS",
    )
