"""kubelet's flags, labels and configuration file."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

from aks_node_agent.config.model.option import NO_ENTRIES, NOT_NEGATIVE, Form, option
from aks_node_agent.config.secret import Base64, Base64Secret


class KubeletDisk(Enum):
    UNSPECIFIED = 0
    OS_DISK = 1
    TEMP_DISK = 2


@dataclass(frozen=True)
class KubeletX509Authentication:
    client_ca_file: str = option("", "The CA of client certificates.", json_name="clientCAFile")


@dataclass(frozen=True)
class KubeletWebhookAuthentication:
    enabled: bool = option(False, "Check bearer tokens with the API server.")
    cache_ttl: str = option(
        "", "How long token checks are cached.", form=Form.DURATION, key="cacheTTL"
    )


@dataclass(frozen=True)
class KubeletAnonymousAuthentication:
    enabled: bool = option(False, "Allow anonymous requests.")


@dataclass(frozen=True)
class KubeletAuthentication:
    x509: KubeletX509Authentication = option(KubeletX509Authentication(), "Client certificates.")
    webhook: KubeletWebhookAuthentication = option(KubeletWebhookAuthentication(), "Bearer tokens.")
    anonymous: KubeletAnonymousAuthentication = option(
        KubeletAnonymousAuthentication(), "Requests with no certificate or token."
    )


@dataclass(frozen=True)
class KubeletWebhookAuthorization:
    cache_authorized_ttl: str = option(
        "", "How long an approval is cached.", form=Form.DURATION, key="cacheAuthorizedTTL"
    )
    cache_unauthorized_ttl: str = option(
        "", "How long a denial is cached.", form=Form.DURATION, key="cacheUnauthorizedTTL"
    )


@dataclass(frozen=True)
class KubeletAuthorization:
    mode: str = option(
        "", "The authorization mode.", form=Form.CHOICE, one_of=("Webhook", "AlwaysAllow")
    )
    webhook: KubeletWebhookAuthorization = option(
        KubeletWebhookAuthorization(), "Caching of the API server's decisions."
    )


@dataclass(frozen=True)
class KubeletConfigFileConfig:
    kind: str = option("", "`KubeletConfiguration`.")
    api_version: str = option("", "`kubelet.config.k8s.io/v1beta1`.")
    static_pod_path: str = option("", "The directory of static pods.")
    address: str = option("", "The address to serve on.", form=Form.ADDRESS)
    read_only_port: int = option(
        0, "The port that needs no credential; 0 for none.", between=(0, 65535)
    )
    tls_cert_file: str = option("", "The serving certificate.")
    tls_private_key_file: str = option("", "The serving certificate's key.")
    tls_cipher_suites: tuple[str, ...] = option((), "The cipher suites to offer.")
    rotate_certificates: bool = option(False, "Renew the client certificate.")
    server_tls_bootstrap: bool = option(
        False,
        "Get the serving certificate from the cluster.",
        "ENABLE_KUBELET_SERVING_CERTIFICATE_ROTATION",
        json_name="serverTLSBootstrap",
    )
    authentication: KubeletAuthentication = option(KubeletAuthentication(), "Who may call kubelet.")
    authorization: KubeletAuthorization = option(KubeletAuthorization(), "What callers may do.")
    event_record_qps: int | None = option(
        None, "Events per second; 0 for no limit.", between=NOT_NEGATIVE, json_name="eventRecordQPS"
    )
    cluster_domain: str = option("", "The cluster's DNS domain.")
    cluster_dns: tuple[str, ...] = option(
        (), "Pods' DNS servers.", form=Form.ADDRESS, json_name="clusterDNS"
    )
    streaming_connection_idle_timeout: str = option(
        "",
        "The idle timeout of exec and port-forward. Dropped for Kubernetes 1.34 and later.",
        form=Form.DURATION,
    )
    node_status_update_frequency: str = option(
        "", "How often the node's status is computed.", form=Form.DURATION
    )
    node_status_report_frequency: str = option(
        "", "How often an unchanged status is sent.", form=Form.DURATION
    )
    image_gc_high_threshold_percent: int | None = option(
        None,
        "Disk use at which images are removed.",
        between=(0, 100),
        json_name="imageGCHighThresholdPercent",
    )
    image_gc_low_threshold_percent: int | None = option(
        None,
        "Disk use at which image removal stops.",
        between=(0, 100),
        json_name="imageGCLowThresholdPercent",
    )
    cgroups_per_qos: bool | None = option(
        None, "A cgroup for each QoS class.", json_name="cgroupsPerQOS"
    )
    cpu_manager_policy: str = option("", "The CPU manager's policy.")
    topology_manager_policy: str = option("", "The topology manager's policy.")
    max_pods: int | None = option(None, "The maximum number of pods.", between=NOT_NEGATIVE)
    pod_pids_limit: int | None = option(None, "The process limit of a pod; -1 for none.")
    resolv_conf: str = option("", "The file on which pods' resolv.conf is based.")
    cpu_cfs_quota: bool | None = option(None, "Enforce CPU limits.", json_name="cpuCFSQuota")
    cpu_cfs_quota_period: str = option(
        "", "The CFS quota period.", form=Form.DURATION, json_name="cpuCFSQuotaPeriod"
    )
    eviction_hard: Mapping[str, str] = option(
        NO_ENTRIES, "Thresholds that evict at once, by signal."
    )
    protect_kernel_defaults: bool = option(False, "Refuse to start where kernel settings differ.")
    feature_gates: Mapping[str, bool] = option(NO_ENTRIES, "Feature gates, by name.")
    fail_swap_on: bool | None = option(None, "Refuse to start with swap on.")
    container_log_max_size: str = option("", "The size at which a container's log rotates.")
    container_log_max_files: int | None = option(None, "Log files kept per container.")
    system_reserved: Mapping[str, str] = option(NO_ENTRIES, "Resources kept for the system.")
    kube_reserved: Mapping[str, str] = option(
        NO_ENTRIES, "Resources kept for kubelet and containerd."
    )
    enforce_node_allocatable: tuple[str, ...] = option(
        (), "Which resource reservations are enforced."
    )
    allowed_unsafe_sysctls: tuple[str, ...] = option((), "Unsafe sysctls that pods may set.")
    serialize_image_pulls: bool | None = option(None, "Pull one image at a time.")
    seccomp_default: bool = option(False, "Give every pod the runtime's seccomp profile.")
    eviction_soft: Mapping[str, str] = option(
        NO_ENTRIES, "Thresholds that evict after a grace period."
    )
    eviction_soft_grace_period: Mapping[str, str] = option(
        NO_ENTRIES, "The grace periods of `eviction_soft`, by signal."
    )
    eviction_max_pod_grace_period: int = option(
        0, "Seconds that a pod gets to stop in a soft eviction."
    )
    kube_reserved_cgroup: str = option("", "The cgroup of `kube_reserved`.")
    system_reserved_cgroup: str = option("", "The cgroup of `system_reserved`.")


@dataclass(frozen=True)
class KubeletConfig:
    kubelet_flags: Mapping[str, str] = option(
        NO_ENTRIES, "Flags by name, with their `--`.", "KUBELET_FLAGS"
    )
    kubelet_node_labels: Mapping[str, str] = option(
        NO_ENTRIES, "The node's labels.", "KUBELET_NODE_LABELS"
    )
    kubelet_disk_type: KubeletDisk = option(
        KubeletDisk.UNSPECIFIED, "The disk under /var/lib/kubelet.", "HAS_KUBELET_DISK_TYPE"
    )
    enable_kubelet_config_file: bool = option(
        False, "Give kubelet the configuration file.", "KUBELET_CONFIG_FILE_ENABLED"
    )
    kubelet_config_file_config: KubeletConfigFileConfig = option(
        KubeletConfigFileConfig(),
        "The settings in kubelet's configuration file.",
        "KUBELET_CONFIG_FILE_CONTENT",
    )
    kubelet_client_key: Base64Secret = option(
        Base64Secret(), "kubelet's client key, if there is no token.", "KUBELET_CLIENT_CONTENT"
    )
    kubelet_client_cert_content: Base64 = option(
        Base64(),
        "kubelet's client certificate.",
        "KUBELET_CLIENT_CERT_CONTENT",
        form=Form.CERTIFICATES,
    )
    container_data_dir: str = option("", "containerd's root directory.", form=Form.PATH)
