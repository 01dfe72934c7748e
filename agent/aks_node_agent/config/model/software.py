"""Where the node's programs come from."""

from dataclasses import dataclass

from aks_node_agent.config.model.option import Form, option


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
        "An archive to use whatever the image holds.",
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
