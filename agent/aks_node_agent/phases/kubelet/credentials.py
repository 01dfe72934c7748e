"""The cluster's CA, and the credential with which kubelet first calls the API server."""

from collections.abc import Iterator

from aks_node_agent.config.model import BootstrappingAuthMethod, NodeConfig
from aks_node_agent.engine.outline import Item
from aks_node_agent.host.kubernetes import KUBECONFIG
from aks_node_agent.steps.file import File

CERTIFICATES = "/etc/kubernetes/certs"
CLUSTER_CA = f"{CERTIFICATES}/ca.crt"
BOOTSTRAP_KUBECONFIG = "/var/lib/kubelet/bootstrap-kubeconfig"


def steps(config: NodeConfig) -> Iterator[Item]:
    yield File(CLUSTER_CA, config.kubernetes_ca_cert.decoded(), 0o600)
    if public_key := config.api_server_config.api_server_public_key:
        yield File(f"{CERTIFICATES}/apiserver.crt", public_key.decoded())
    if token := bootstrap_token(config):
        user = {"token": token}
        text = _kubeconfig(config, "bootstrap-context", "kubelet-bootstrap", user)
        yield File(BOOTSTRAP_KUBECONFIG, text, 0o600, secret=True)
    elif not bootstraps_securely(config):
        yield from _client_certificate(config)


def bootstrap_token(config: NodeConfig) -> str:
    token = config.bootstrapping_config.tls_bootstrapping_token
    return token.reveal() if token else ""


def bootstraps_securely(config: NodeConfig) -> bool:
    method = config.bootstrapping_config.bootstrapping_auth_method
    return method is BootstrappingAuthMethod.SECURE_TLS_BOOTSTRAPPING


def cluster_entry(config: NodeConfig) -> dict[str, str]:
    name = config.api_server_config.api_server_name
    host = f"[{name}]" if ":" in name else name
    server = f"https://{host}:{config.carried.api_server_port or 443}"
    return {"server": server, "certificate-authority": CLUSTER_CA}


def _client_certificate(config: NodeConfig) -> Iterator[Item]:
    kubelet = config.kubelet_config
    key, certificate = f"{CERTIFICATES}/client.key", f"{CERTIFICATES}/client.crt"
    yield File(key, kubelet.kubelet_client_key.decoded(), 0o600, secret=True)
    yield File(certificate, kubelet.kubelet_client_cert_content.decoded())
    user = {"client-certificate": certificate, "client-key": key}
    yield File(KUBECONFIG, _kubeconfig(config, "localclustercontext", "client", user), 0o600)


def _kubeconfig(config: NodeConfig, context: str, user_name: str, user: dict[str, str]) -> str:
    import yaml

    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "localcluster", "cluster": cluster_entry(config)}],
        "users": [{"name": user_name, "user": user}],
        "contexts": [{"name": context, "context": {"cluster": "localcluster", "user": user_name}}],
        "current-context": context,
    }
    return yaml.safe_dump(kubeconfig, sort_keys=False)
