"""Kernel and operating system tuning."""

from dataclasses import dataclass

from aks_node_agent.config.model.option import NOT_NEGATIVE, Form, option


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
        "The size of their hash table.", "net.netfilter.nf_conntrack_buckets"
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
        0, "Its size, in units of 1000 KiB.", "SWAP_FILE_SIZE_MB", between=NOT_NEGATIVE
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
        "When memory is compacted for them.",
        "THP_DEFRAG",
        form=Form.CHOICE,
        one_of=("always", "defer", "defer+madvise", "madvise", "never"),
    )
