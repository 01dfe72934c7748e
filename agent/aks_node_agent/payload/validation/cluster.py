"""What a node needs in order to join."""

import re
from collections.abc import Iterator

from aks_node_agent.config.model import BootstrappingAuthMethod, NodeConfig
from aks_node_agent.config.model.node import LONGEST_CSE_TIMEOUT
from aks_node_agent.payload.findings import Finding, error, warning

_KUBERNETES_VERSION = re.compile(r"[0-9]{1,4}\.[0-9]{1,4}\.[0-9]{1,4}(?:[-+][0-9A-Za-z.+-]+)?")
_TOKEN = re.compile(r"[a-z0-9]{6}\.[a-z0-9]{16}")
_TOKEN_PATH = "bootstrapping_config.tls_bootstrapping_token"


def check(config: NodeConfig) -> Iterator[Finding]:
    yield from _check_versions(config)
    yield from _check_credentials(config)
    if not config.pre_provision_only:
        yield from _check_cluster_is_named(config)
    if config.cse_timeout is not None and not 0 <= config.cse_timeout <= LONGEST_CSE_TIMEOUT:
        message = f"is not from 1 to {LONGEST_CSE_TIMEOUT} seconds, so the default is used"
        yield warning("cse_timeout", "range", message)
    cloud = config.custom_cloud_config
    if cloud.custom_cloud_env_name.lower() == "akscustom" and not cloud.custom_env_json_content:
        path = "custom_cloud_config.custom_env_json_content"
        yield warning(path, "contradiction", "is missing, though this is a custom cloud")


def _check_versions(config: NodeConfig) -> Iterator[Finding]:
    if not config.version:
        yield _missing("version", 'Add "version": "v1".')
    elif config.version == "v0":
        yield warning("version", "deprecated", "v0 is deprecated, and is read as v1")
    elif config.version != "v1":
        yield error("version", "version", "must be v1 or v0", "A newer schema needs a newer agent.")
    hint = "Give all three numbers, like 1.33.2."
    if not config.kubernetes_version:
        yield _missing("kubernetes_version", hint)
    elif not _KUBERNETES_VERSION.fullmatch(config.kubernetes_version):
        yield error("kubernetes_version", "version", "is not a Kubernetes version", hint)


def _check_cluster_is_named(config: NodeConfig) -> Iterator[Finding]:
    if not config.api_server_config.api_server_name:
        yield _missing("api_server_config.api_server_name", "Give the API server's host name.")
    if not config.kubernetes_ca_cert:
        hint = "It is `certificate-authority-data` in the cluster's kubeconfig."
        yield _missing("kubernetes_ca_cert", hint)


def _check_credentials(config: NodeConfig) -> Iterator[Finding]:
    token = config.bootstrapping_config.tls_bootstrapping_token
    method = config.bootstrapping_config.bootstrapping_auth_method
    key = config.kubelet_config.kubelet_client_key
    certificate = config.kubelet_config.kubelet_client_cert_content
    if method in (BootstrappingAuthMethod.ARC_MSI, BootstrappingAuthMethod.AZURE_MSI):
        path = "bootstrapping_config.bootstrapping_auth_method"
        yield warning(path, "no-effect", f"{method.name} has no effect on a node")
    if token and not _TOKEN.fullmatch(token.reveal()):
        hint = "A token is 6 lower-case letters or digits, a dot, and 16 more."
        yield error(_TOKEN_PATH, "token", "is not a bootstrap token", hint)
    secure = method is BootstrappingAuthMethod.SECURE_TLS_BOOTSTRAPPING
    if token or secure or config.pre_provision_only:
        return
    if not key and not certificate:
        hint = "kubelet needs a token, secure TLS bootstrapping, or a client certificate and key."
        yield _missing(_TOKEN_PATH, hint)
    elif not (key and certificate):
        name = "kubelet_client_cert_content" if key else "kubelet_client_key"
        yield _missing(f"kubelet_config.{name}", "A client certificate and its key go together.")


def _missing(path: str, hint: str) -> Finding:
    return error(path, "required", "is missing", hint)
