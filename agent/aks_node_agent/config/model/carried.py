"""What a CSE command or the draft can say and AKSNodeConfig has no field for."""

from dataclasses import dataclass

from aks_node_agent.config.model.option import Form, option
from aks_node_agent.config.secret import Base64


@dataclass(frozen=True)
class Carried:
    api_server_port: int | None = option(
        None, "The port in the draft's endpoint. Default: 443.", between=(1, 65535)
    )
    network_plugin: str = option("", "No effect.")  # One outside the enum brings its own set-up.
    network_policy: str = option("", "A policy engine outside the enum.")
    target_cloud: str = option(
        "", "The cloud's name in azure.json. Default: by location.", "TARGET_CLOUD", form=Form.WORD
    )
    target_environment: str = option("", "No effect.", "TARGET_ENVIRONMENT", form=Form.WORD)
    arm_resource_endpoint: str = option(
        "", "The resource manager's URL.", "ARM_RESOURCE_ENDPOINT", form=Form.WORD
    )
    mcr_repository_base: str = option(
        "", "The registry of Microsoft's images.", "MCR_REPOSITORY_BASE", form=Form.WORD
    )
    block_outbound_network: bool = option(
        False, "The cluster has no route to the internet.", "BLOCK_OUTBOUND_NETWORK"
    )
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
        "The same, for a node whose GPU set-up is skipped.",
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
        Base64(), "The same, with the hosts plugin.", "LOCALDNS_COREFILE_WITH_HOSTS"
    )
