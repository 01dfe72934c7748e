"""Secure TLS bootstrap: the image's client trades the VM's attested identity for a kubeconfig."""

from collections.abc import Iterator

from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.config.model import NodeConfig
from aks_node_agent.engine.outline import Item
from aks_node_agent.engine.step import OnFailure
from aks_node_agent.host.facts import Facts
from aks_node_agent.host.kubernetes import KUBECONFIG
from aks_node_agent.host.machine import Host
from aks_node_agent.host.systemd import KUBELET_UNIT
from aks_node_agent.phases import cluster
from aks_node_agent.phases.kubelet.cloud_provider import AZURE_JSON
from aks_node_agent.phases.kubelet.credentials import (
    CLUSTER_CA,
    bootstrap_token,
    bootstraps_securely,
)
from aks_node_agent.steps.action import Check
from aks_node_agent.steps.artifact import Artifact
from aks_node_agent.steps.file import File
from aks_node_agent.steps.unit_file import command_line, drop_in, environment_file, unit_file

UNIT = "secure-tls-bootstrap.service"
DEFAULTS = "/etc/default/secure-tls-bootstrap"
TIME_LIMIT = 300
CODE = ExitCode.SECURE_BOOTSTRAP_ENABLE
_CLIENT = "/opt/bin/aks-secure-tls-bootstrap-client"
_AKS_SERVER_APPLICATION = "6dae42f8-4368-4678-94ff-3960e28e3630"
_TIMEOUTS = (
    "validate_kubeconfig",
    "get_access_token",
    "get_instance_data",
    "get_nonce",
    "get_attested_data",
    "get_credential",
)


def client(config: NodeConfig, facts: Facts) -> Iterator[Item]:
    url = config.bootstrapping_config.secure_tls_bootstrapping_custom_client_download_url
    if url and bootstraps_securely(config):
        code = ExitCode.SECURE_BOOTSTRAP_DOWNLOAD
        files = {_CLIENT.rpartition("/")[2]: _CLIENT}
        source = cluster.source_at(url, config, facts, code)
        yield Artifact("the secure TLS bootstrap client", files, [source], code=code)


def steps(config: NodeConfig, facts: Facts) -> Iterator[Item]:
    """kubelet's unit pulls this one in, so nothing is enabled or started here."""
    if not bootstraps_securely(config):
        return
    yield Check("secure-bootstrap-client", _client_exists, code=CODE, on_failure=on_failure(config))
    variables = {"BOOTSTRAP_FLAGS": " ".join(_flags(config)), **cluster.cloud_variables(config)}
    yield File(DEFAULTS, environment_file(variables), 0o600)
    if not facts.image_has_unit(UNIT):
        yield _unit()
    # Without a limit, a client that hangs would keep kubelet from ever trying the token.
    service = {"EnvironmentFile": DEFAULTS, "TimeoutStartSec": str(TIME_LIMIT)}
    sections = {"Unit": {"Before": KUBELET_UNIT}, "Service": service}
    yield drop_in(UNIT, "10-securetlsbootstrap.conf", sections)


def on_failure(config: NodeConfig) -> OnFailure:
    return OnFailure.WARN if bootstrap_token(config) else OnFailure.FAIL


def _client_exists(host: Host) -> None:
    if not host.files.exists(_CLIENT):
        raise Failure(
            f"secure TLS bootstrap needs {_CLIENT}, which is not installed",
            hint="Add it to the image, or give its download URL in bootstrapping_config.",
        )


def _flags(config: NodeConfig) -> list[str]:
    def stated(name: str) -> str | None:
        value: str | None = getattr(config.bootstrapping_config, f"secure_tls_bootstrapping_{name}")
        return value

    values = {
        "aad_resource": stated("aad_resource") or _AKS_SERVER_APPLICATION,
        "apiserver_fqdn": config.api_server_config.api_server_name,
        "cloud_provider_config": AZURE_JSON,
        "user_assigned_identity_id": stated("user_assigned_identity_id"),
        **{f"{step}_timeout": stated(f"{step}_timeout") for step in _TIMEOUTS},
    }
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value]


def _unit() -> File:
    command = command_line(
        _CLIENT,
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
            "ConditionPathExists": _CLIENT,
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
    return unit_file(UNIT, sections)
