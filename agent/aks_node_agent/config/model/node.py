"""The whole payload: AKSNodeConfig v1, by the names of its protobuf definition."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

from aks_node_agent.config.model.carried import Carried
from aks_node_agent.config.model.cluster import (
    ApiServerConfig,
    AuthConfig,
    BootstrappingConfig,
    ClusterConfig,
    CustomCloudConfig,
    ServiceAccountImagePullProfile,
)
from aks_node_agent.config.model.gpu import GpuConfig
from aks_node_agent.config.model.kubelet import KubeletConfig
from aks_node_agent.config.model.linux import CustomLinuxOsConfig
from aks_node_agent.config.model.network import (
    CustomSearchDomainConfig,
    HttpProxyConfig,
    ImdsRestrictionConfig,
    LocalDnsProfile,
    NetworkConfig,
)
from aks_node_agent.config.model.option import NO_ENTRIES, Form, option
from aks_node_agent.config.model.software import ContainerdConfig, KubeBinaryConfig, RuncConfig
from aks_node_agent.config.secret import Base64

LONGEST_CSE_TIMEOUT = 21_600


class WorkloadRuntime(Enum):
    UNSPECIFIED = 0
    OCI_CONTAINER = 1


@dataclass(frozen=True)
class NodeConfig:
    version: str = option("", "The schema: `v1`, or the older `v0`.")
    kube_binary_config: KubeBinaryConfig = option(
        KubeBinaryConfig(), "Where Kubernetes comes from."
    )
    custom_cloud_config: CustomCloudConfig = option(
        CustomCloudConfig(), "An air-gapped or sovereign cloud."
    )
    api_server_config: ApiServerConfig = option(ApiServerConfig(), "The API server.")
    cluster_config: ClusterConfig = option(
        ClusterConfig(), "The cluster's Azure resources, for azure.json."
    )
    bootstrapping_config: BootstrappingConfig = option(BootstrappingConfig(), "How kubelet joins.")
    auth_config: AuthConfig = option(AuthConfig(), "The node's Azure identity.")
    runc_config: RuncConfig = option(RuncConfig(), "Where runc comes from.")
    containerd_config: ContainerdConfig = option(ContainerdConfig(), "Where containerd comes from.")
    kubelet_config: KubeletConfig = option(KubeletConfig(), "kubelet.")
    custom_search_domain_config: CustomSearchDomainConfig = option(
        CustomSearchDomainConfig(), "A realm to join; it needs all three fields."
    )
    custom_linux_os_config: CustomLinuxOsConfig = option(
        CustomLinuxOsConfig(), "Kernel tuning and swap."
    )
    http_proxy_config: HttpProxyConfig = option(
        HttpProxyConfig(), "The proxy for outbound traffic."
    )
    gpu_config: GpuConfig = option(GpuConfig(), "GPUs and MIG.")
    network_config: NetworkConfig = option(NetworkConfig(), "Pod networking.")
    kubernetes_ca_cert: Base64 = option(
        Base64(), "The cluster's CA.", "KUBE_CA_CRT", form=Form.CERTIFICATES
    )
    kubernetes_version: str = option(
        "", "kubelet's version, such as `1.33.2`.", "KUBERNETES_VERSION"
    )
    kube_proxy_url: str = option("", "No effect.", "KUBEPROXY_URL")
    vm_size: str = option("", "The VM size. Default: from IMDS.", form=Form.WORD)
    linux_admin_username: str = option(
        "", "The administrator's account. Default: azureuser.", "ADMINUSER", form=Form.WORD
    )
    is_vhd: bool | None = option(None, "The image is an AKS image.", "IS_VHD")
    enable_ssh: bool | None = option(
        None, "False stops the SSH server. Default: true.", "DISABLE_SSH"
    )
    enable_unattended_upgrade: bool = option(
        False, "Install OS updates automatically.", "ENABLE_UNATTENDED_UPGRADES"
    )
    message_of_the_day: Base64 = option(Base64(), "The content of /etc/motd.", "MESSAGE_OF_THE_DAY")
    enable_hosts_config_agent: bool = option(
        False, "Keep a private API server's address in /etc/hosts.", "ENABLE_HOSTS_CONFIG_AGENT"
    )
    custom_ca_certs: tuple[Base64, ...] = option(
        (), "CAs to add to the trust store.", "CUSTOM_CA_CERT_<n>", form=Form.CERTIFICATES
    )
    provision_output: str = option("", "No effect.")
    workload_runtime: WorkloadRuntime = option(WorkloadRuntime.UNSPECIFIED, "No effect.")
    ipv6_dual_stack_enabled: bool = option(
        False, "Configure IPv6 beside IPv4.", "IPV6_DUAL_STACK_ENABLED"
    )
    outbound_command: str = option(
        "", "A command whose URL is probed before joining. It is never run.", "OUTBOUND_COMMAND"
    )
    azure_private_registry_server: str = option("", "No effect.", "AZURE_PRIVATE_REGISTRY_SERVER")
    private_egress_proxy_address: str = option("", "No effect.", "PRIVATE_EGRESS_PROXY_ADDRESS")
    enable_artifact_streaming: bool = option(
        False, "Stream images with overlaybd.", "ARTIFACT_STREAMING_ENABLED"
    )
    is_kata: bool = option(False, "Add the Kata runtimes.", "IS_KATA")
    needs_cgroupv2: bool | None = option(
        None, "Use the systemd cgroup driver. Default: by the machine.", "NEEDS_CGROUPV2"
    )
    disable_custom_data: bool = option(False, "No effect.")
    bootstrap_profile_container_registry_server: str = option(
        "",
        "The registry of a network-isolated cluster.",
        "BOOTSTRAP_PROFILE_CONTAINER_REGISTRY_SERVER",
        form=Form.WORD,
    )
    imds_restriction_config: ImdsRestrictionConfig = option(
        ImdsRestrictionConfig(), "Pods' access to IMDS."
    )
    pre_provision_only: bool = option(
        False, "Prepare an image, and join no cluster.", "PRE_PROVISION_ONLY"
    )
    local_dns_profile: LocalDnsProfile = option(LocalDnsProfile(), "The node-local DNS cache.")
    disable_pubkey_auth: bool | None = option(None, "Refuse SSH keys.", "DISABLE_PUBKEY_AUTH")
    service_account_image_pull_profile: ServiceAccountImagePullProfile = option(
        ServiceAccountImagePullProfile(), "Image pulls by workload identity."
    )
    cse_timeout: int | None = option(
        None, f"Seconds for provisioning, up to {LONGEST_CSE_TIMEOUT}. Default: 900.", "CSE_TIMEOUT"
    )
    enabled_features: Mapping[str, str] = option(NO_ENTRIES, "Feature switches, by name.")
    carried: Carried = option(Carried(), "What AKSNodeConfig has no field for. JSON cannot set it.")
