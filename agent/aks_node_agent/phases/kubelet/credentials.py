"""kubelet's TLS material as a client: the cluster's CA and its first credential.

In secure TLS bootstrap, the image's client trades the VM's attested identity for a kubeconfig.
"""

import math
from collections.abc import Iterator
from functools import partial

from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.config.model.cluster import BootstrappingAuthMethod
from aks_node_agent.config.model.node import LONGEST_CSE_TIMEOUT, NodeConfig
from aks_node_agent.config.pem import PRIVATE_KEY
from aks_node_agent.config.text import duration_seconds, join_port
from aks_node_agent.engine.actions import Probe
from aks_node_agent.engine.artifacts import Artifact
from aks_node_agent.engine.files import File
from aks_node_agent.engine.step import OnFailure, PlanItem
from aks_node_agent.engine.units import command_line, drop_in, environment_file, unit_file
from aks_node_agent.host.facts import Facts
from aks_node_agent.host.kubernetes import KUBECONFIG
from aks_node_agent.host.machine import Host
from aks_node_agent.host.systemd import KUBELET_UNIT
from aks_node_agent.phases import cluster
from aks_node_agent.phases.kubelet.azure import AZURE_JSON
from aks_node_agent.phases.pem_files import content_for

CERTIFICATES = "/etc/kubernetes/certs"
CLUSTER_CA = f"{CERTIFICATES}/ca.crt"
BOOTSTRAP_KUBECONFIG = "/var/lib/kubelet/bootstrap-kubeconfig"

SECURE_BOOTSTRAP_UNIT = "secure-tls-bootstrap.service"
SECURE_BOOTSTRAP_DEFAULTS = "/etc/default/secure-tls-bootstrap"
SECURE_BOOTSTRAP_CODE = ExitCode.SECURE_BOOTSTRAP_ENABLE
BOOTSTRAP_CLIENT = "/opt/bin/aks-secure-tls-bootstrap-client"
_AKS_SERVER_APPLICATION = "6dae42f8-4368-4678-94ff-3960e28e3630"
# The client's own seconds for each step, which it uses where a flag is absent or zero.
_CLIENT_TIMEOUTS = {
    "validate_kubeconfig": 15,
    "get_access_token": 60,
    "get_instance_data": 15,
    "get_nonce": 15,
    "get_attested_data": 15,
    "get_credential": 360,
}
_CLIENT_SPARE_SECONDS = 30


def credential_steps(config: NodeConfig, facts: Facts) -> Iterator[PlanItem]:
    yield File(
        CLUSTER_CA, content_for(CLUSTER_CA, config.kubernetes_ca_cert.decoded(), facts), 0o600
    )
    if public_key := config.api_server_config.api_server_public_key:
        path = f"{CERTIFICATES}/apiserver.crt"
        yield File(path, content_for(path, public_key.decoded(), facts))
    if token := bootstrap_token(config):
        user = {"token": token}
        text = _kubeconfig(config, "bootstrap-context", "kubelet-bootstrap", user)
        yield File(BOOTSTRAP_KUBECONFIG, text, 0o600, secret=True)
    elif not bootstraps_securely(config):
        yield from _client_certificate(config, facts)


def bootstrap_token(config: NodeConfig) -> str:
    token = config.bootstrapping_config.tls_bootstrapping_token
    return token.reveal() if token else ""


def bootstraps_securely(config: NodeConfig) -> bool:
    method = config.bootstrapping_config.bootstrapping_auth_method
    return method is BootstrappingAuthMethod.SECURE_TLS_BOOTSTRAPPING


def cluster_entry(config: NodeConfig) -> dict[str, str]:
    api_server = config.api_server_config
    server = f"https://{join_port(api_server.host, api_server.port)}"
    return {"server": server, "certificate-authority": CLUSTER_CA}


def _client_certificate(config: NodeConfig, facts: Facts) -> Iterator[PlanItem]:
    kubelet = config.kubelet_config
    key, certificate = f"{CERTIFICATES}/client.key", f"{CERTIFICATES}/client.crt"
    key_text = content_for(key, kubelet.kubelet_client_key.decoded(), facts, PRIVATE_KEY)
    yield File(key, key_text, 0o600, secret=True)
    yield File(
        certificate, content_for(certificate, kubelet.kubelet_client_cert_content.decoded(), facts)
    )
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


def secure_bootstrap_client(config: NodeConfig, facts: Facts) -> Iterator[PlanItem]:
    url = config.bootstrapping_config.secure_tls_bootstrapping_custom_client_download_url
    if url and bootstraps_securely(config):
        code = ExitCode.SECURE_BOOTSTRAP_DOWNLOAD
        files = {BOOTSTRAP_CLIENT.rpartition("/")[2]: BOOTSTRAP_CLIENT}
        source = cluster.source_at(url, config, facts, code)
        yield Artifact("the secure TLS bootstrap client", files, [source], code=code)


def secure_bootstrap_steps(config: NodeConfig, facts: Facts) -> Iterator[PlanItem]:
    """Yield the steps that set up the secure bootstrap unit, which kubelet's unit pulls in."""
    if not bootstraps_securely(config):
        return
    yield Probe(
        "secure-bootstrap-client",
        _require_client,
        code=SECURE_BOOTSTRAP_CODE,
        on_failure=on_secure_bootstrap_failure(config),
    )
    variables = {
        "BOOTSTRAP_FLAGS": " ".join(_client_flags(config)),
        **cluster.cloud_variables(config),
    }
    yield File(SECURE_BOOTSTRAP_DEFAULTS, environment_file(variables), 0o600)
    if not facts.image_has_unit(SECURE_BOOTSTRAP_UNIT):
        yield _client_unit()
    # Without a limit, a client that hangs would keep kubelet from ever trying the token.
    service = {
        "EnvironmentFile": SECURE_BOOTSTRAP_DEFAULTS,
        "TimeoutStartSec": str(secure_bootstrap_timeout(config)),
    }
    sections = {"Unit": {"Before": KUBELET_UNIT}, "Service": service}
    yield drop_in(SECURE_BOOTSTRAP_UNIT, "10-securetlsbootstrap.conf", sections)


def secure_bootstrap_timeout(config: NodeConfig) -> int:
    """Return the seconds after which the client has overrun all of its limits, and so is hung."""
    seconds = sum(
        duration_seconds(_client_setting(config, f"{step}_timeout")) or default
        for step, default in _CLIENT_TIMEOUTS.items()
    )
    return math.ceil(min(seconds, LONGEST_CSE_TIMEOUT)) + _CLIENT_SPARE_SECONDS


def on_secure_bootstrap_failure(config: NodeConfig) -> OnFailure:
    return OnFailure.WARN if bootstrap_token(config) else OnFailure.FAIL


def _require_client(host: Host) -> None:
    if not host.files.exists(BOOTSTRAP_CLIENT):
        raise Failure(
            f"secure TLS bootstrap needs {BOOTSTRAP_CLIENT}, which is not installed",
            hint="Add it to the image, or give its download URL in bootstrapping_config.",
        )


def _client_setting(config: NodeConfig, name: str) -> str:
    return getattr(config.bootstrapping_config, f"secure_tls_bootstrapping_{name}") or ""


def _client_flags(config: NodeConfig) -> list[str]:
    stated = partial(_client_setting, config)
    values = {
        "aad_resource": stated("aad_resource") or _AKS_SERVER_APPLICATION,
        "apiserver_fqdn": config.api_server_config.host,
        "cloud_provider_config": AZURE_JSON,
        "user_assigned_identity_id": stated("user_assigned_identity_id"),
        **{f"{step}_timeout": stated(f"{step}_timeout") for step in _CLIENT_TIMEOUTS},
    }
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value]


def _client_unit() -> File:
    command = command_line(
        BOOTSTRAP_CLIENT,
        "--verbose",
        "--ensure-authorized",
        "--next-proto=aks-tls-bootstrap",
        f"--kubeconfig={KUBECONFIG}",
        "--cert-dir=/var/lib/kubelet/pki",
        f"--cluster-ca-file={CLUSTER_CA}",
        "--log-file=/var/log/azure/aks/secure-tls-bootstrap.log",
    )
    sections = {
        "Unit": {
            "Description": "Secure TLS bootstrap of kubelet's credential",
            "ConditionPathExists": BOOTSTRAP_CLIENT,
            "Wants": "network-online.target",
            "After": "network-online.target",
        },
        "Service": {
            "Type": "oneshot",
            "RemainAfterExit": "yes",
            "LogsDirectory": "azure/aks",
            "ExecStart": f"{command} $BOOTSTRAP_FLAGS",
        },
    }
    return unit_file(SECURE_BOOTSTRAP_UNIT, sections)
