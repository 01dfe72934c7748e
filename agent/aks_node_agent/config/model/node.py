"""NodeConfig, the whole payload: AKSNodeConfig v1, with its protobuf field names.

The small sections are here too: download sources, the GPU, and fields of other dialects only.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

from aks_node_agent.config.model.cluster import (
    ApiServerConfig,
    AuthConfig,
    BootstrappingConfig,
    ClusterConfig,
    CustomCloudConfig,
    ServiceAccountImagePullProfile,
)
from aks_node_agent.config.model.kubelet import KubeletConfig
from aks_node_agent.config.model.option import NO_ENTRIES, Form, option
from aks_node_agent.config.model.system import (
    CustomLinuxOsConfig,
    CustomSearchDomainConfig,
    HttpProxyConfig,
    ImdsRestrictionConfig,
    LocalDnsProfile,
    NetworkConfig,
)
from aks_node_agent.config.secret import Base64

LONGEST_CSE_TIMEOUT = 21_600


@dataclass(frozen=True)
class KubeBinaryConfig:
    kube_binary_url: str = option(
        "",
        "The Kubernetes node archive, if the image lacks this version.",
        "KUBE_BINARY_URL",
        form=Form.SOURCE,
    )
    custom_kube_binary_url: str = option(
        "",
        "An archive that overrides the binaries on the image.",
        "CUSTOM_KUBE_BINARY_URL",
        form=Form.SOURCE,
    )
    private_kube_binary_url: str = option(
        "",
        "A private build that is cached on the image.",
        "PRIVATE_KUBE_BINARY_URL",
        form=Form.SOURCE,
    )
    pod_infra_container_image_url: str = option("", "The pause image.", form=Form.WORD)
    linux_credential_provider_url: str = option(
        "",
        "The ACR credential provider's archive.",
        "CREDENTIAL_PROVIDER_DOWNLOAD_URL",
        form=Form.SOURCE,
    )


@dataclass(frozen=True)
class RuncConfig:
    runc_version: str = option("", "No effect.", "RUNC_VERSION")
    runc_package_url: str = option(
        "", "A runc package to install.", "RUNC_PACKAGE_URL", form=Form.SOURCE
    )


@dataclass(frozen=True)
class ContainerdConfig:
    containerd_download_url_base: str = option("", "No effect.", "CONTAINERD_DOWNLOAD_URL_BASE")
    containerd_version: str = option("", "No effect.", "CONTAINERD_VERSION")
    containerd_package_url: str = option(
        "", "A containerd package to install.", "CONTAINERD_PACKAGE_URL", form=Form.SOURCE
    )


@dataclass(frozen=True)
class GpuConfig:
    enable_nvidia: bool | None = option(
        None,
        "Set up NVIDIA GPUs. Default: true if the VM has one or a MIG field is set.",
        "GPU_NODE",
    )
    config_gpu_driver: bool = option(
        False,
        "Replace a driver of another version or kernel. A missing one is always installed.",
        "CONFIG_GPU_DRIVER_IF_NEEDED",
    )
    gpu_device_plugin: bool = option(False, "No effect.", "ENABLE_GPU_DEVICE_PLUGIN_IF_NEEDED")
    gpu_instance_profile: str = option(
        "", "One MIG profile with which to fill each GPU.", "GPU_INSTANCE_PROFILE"
    )
    enable_amd_gpu: bool | None = option(None, "No effect.")
    managed_gpu_experience_afec_enabled: bool = option(
        False, "No effect.", "MANAGED_GPU_EXPERIENCE_AFEC_ENABLED"
    )
    enable_managed_gpu: bool = option(
        False, "Run the device plugin and DCGM.", "ENABLE_MANAGED_GPU"
    )
    mig_strategy: str = option(
        "",
        "How the device plugin names partitions.",
        "NVIDIA_MIG_STRATEGY",
        one_of=("None", "Single", "Mixed"),
    )
    mig_profile_layout: tuple[str, ...] = option(
        (),
        "Each GPU's MIG instances, in order. It overrides the other MIG fields.",
        "NVIDIA_MIG_PROFILE_LAYOUT",
    )
    enable_managed_gpu_dra: bool = option(False, "Run the DRA driver.", "ENABLE_MANAGED_GPU_DRA")
    mig_profiles: tuple[str, ...] = option(
        (),
        "An older form of `mig_profile_layout`: a list with `Mixed`, otherwise one profile.",
        "MIG_PROFILES",
    )


@dataclass(frozen=True)
class Carried:
    """Values that a CSE command or the draft can set, but AKSNodeConfig has no field for."""

    network_plugin: str = option("", "No effect.")  # A non-enum plugin sets itself up.
    network_policy: str = option("", "A network policy engine that the enum lacks.")
    target_cloud: str = option(
        "", "The cloud's name in azure.json. Default: by location.", "TARGET_CLOUD", form=Form.WORD
    )
    target_environment: str = option("", "No effect.", "TARGET_ENVIRONMENT", form=Form.WORD)
    arm_resource_endpoint: str = option(
        "", "The resource manager's URL.", "ARM_RESOURCE_ENDPOINT", form=Form.WORD
    )
    mcr_repository_base: str = option(
        "", "The registry of Microsoft's images.", "MCR_REPOSITORY_BASE", form=Form.REGISTRY
    )
    block_outbound_network: bool = option(
        False, "The cluster has no route to the internet.", "BLOCK_OUTBOUND_NETWORK"
    )
    mig_layout: str = option("", "A layout from `--mig-layout`. No payload can set it.")
    gpu_driver_type: str = option(
        "", "The driver's flavour. Default: by VM size.", "GPU_DRIVER_TYPE", form=Form.WORD
    )
    gpu_driver_version: str = option(
        "", "The driver's version. Default: the image's.", "GPU_DRIVER_VERSION", form=Form.WORD
    )
    gpu_image_sha: str = option(
        "", "The suffix of the installer image's tag.", "GPU_IMAGE_SHA", form=Form.WORD
    )
    gpu_needs_fabric_manager: bool | None = option(
        None, "Run fabric manager. Default: by the hardware.", "GPU_NEEDS_FABRIC_MANAGER"
    )
    containerd_config: Base64 = option(
        Base64(), "containerd's whole configuration.", "CONTAINERD_CONFIG_CONTENT", form=Form.TOML
    )
    containerd_config_no_gpu: Base64 = option(
        Base64(),
        "containerd's whole configuration for a node whose GPU set-up is skipped.",
        "CONTAINERD_CONFIG_NO_GPU_CONTENT",
        form=Form.TOML,
    )
    kubelet_config_file: Base64 = option(
        Base64(),
        "kubelet's whole configuration file.",
        "KUBELET_CONFIG_FILE_CONTENT",
        form=Form.JSON,
    )
    sysctl_content: Base64 = option(Base64(), "The whole sysctl file.", "SYSCTL_CONTENT")
    kubenet_template: Base64 = option(
        Base64(), "The CNI template that containerd fills in.", "KUBENET_TEMPLATE"
    )
    localdns_generated_corefile: Base64 = option(
        Base64(), "The local DNS Corefile, in older commands.", "LOCALDNS_GENERATED_COREFILE"
    )
    localdns_corefile_base: Base64 = option(
        Base64(), "The local DNS Corefile.", "LOCALDNS_COREFILE_BASE"
    )
    localdns_corefile_with_hosts: Base64 = option(
        Base64(), "The local DNS Corefile with the hosts plugin.", "LOCALDNS_COREFILE_WITH_HOSTS"
    )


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
    kubelet_config: KubeletConfig = option(
        KubeletConfig(), "kubelet's flags, labels and configuration file."
    )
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
        form=Form.REGISTRY,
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
    carried: Carried = option(
        Carried(), "Values that have no AKSNodeConfig field. JSON cannot set them."
    )
