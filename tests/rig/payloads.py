"""Payloads for the rig's cluster, and the places on a VM where one can be put."""

import base64
import json

from tests.rig import network
from tests.rig.archives import as_bytes
from tests.rig.disk_image import PAUSE_IMAGE

KUBENET_NODE = {
    "version": "v1",
    "kube_binary_config": {"pod_infra_container_image_url": PAUSE_IMAGE},
    "network_config": {"network_plugin": "NETWORK_PLUGIN_KUBENET"},
    "outbound_command": "curl -v --insecure --proxy-insecure https://mcr.microsoft.com/v2/",
}
DEMO = {
    "gpu_config": {
        "enable_nvidia": True,
        "config_gpu_driver": True,
        "enable_managed_gpu": True,
        "mig_strategy": "Mixed",
        "mig_profile_layout": ["MIG3g", "MIG2g", "MIG1g", "MIG1g"],
    }
}


def merged(base, changes):
    """`base` with `changes` merged in at every depth. None removes a key."""
    result = dict(base)
    for key, value in changes.items():
        if value is None:
            result.pop(key, None)
        elif isinstance(value, dict):
            result[key] = merged(result.get(key, {}), value)
        else:
            result[key] = value
    return result


def cluster_fields(cluster):
    return {
        "api_server_config": {"api_server_name": network.API_SERVER_NAME},
        "bootstrapping_config": {"tls_bootstrapping_token": cluster.token},
        "kubernetes_ca_cert": base64.b64encode(cluster.ca_pem.encode()).decode(),
        "kubernetes_version": cluster.version,
    }


def cluster_variables(cluster, labels):
    """The least that a CSE command says."""
    return {
        "ADMINUSER": "azureuser",
        "KUBERNETES_VERSION": cluster.version,
        "API_SERVER_NAME": network.API_SERVER_NAME,
        "KUBE_CA_CRT": cluster_fields(cluster)["kubernetes_ca_cert"],
        "TLS_BOOTSTRAP_TOKEN": cluster.token,
        "KUBELET_NODE_LABELS": labels,
    }


def completed(content, cluster):
    """An AKSNodeConfig in JSON gets the cluster's fields that it lacks; all else stays as it is."""
    try:
        payload = json.loads(content)
    except ValueError:
        return content
    if not isinstance(payload, dict) or "version" not in payload:
        return content
    return json.dumps(_with_defaults(payload, cluster_fields(cluster)), indent=2).encode()


def _with_defaults(message, defaults):
    result = dict(message)
    for name, default in defaults.items():
        first, *others = name.split("_")
        camel_case = first + "".join(map(str.capitalize, others))
        key = camel_case if camel_case in message else name
        if result.get(key) is None:
            result[key] = default
        elif isinstance(result[key], dict) and isinstance(default, dict):
            result[key] = _with_defaults(result[key], default)
    return result


def as_custom_data(content):
    """The file in which Azure's provisioning leaves a VM's custom data."""
    ovf = f"""<?xml version="1.0" encoding="utf-8"?>
<Environment xmlns="http://schemas.dmtf.org/ovf/environment/1"
    xmlns:wa="http://schemas.microsoft.com/windowsazure">
  <wa:ProvisioningSection>
    <LinuxProvisioningConfigurationSet xmlns="http://schemas.microsoft.com/windowsazure">
      <HostName>{network.NODE_NAME}</HostName>
      <CustomData>{base64.b64encode(as_bytes(content)).decode()}</CustomData>
    </LinuxProvisioningConfigurationSet>
  </wa:ProvisioningSection>
</Environment>
"""
    return {"/var/lib/waagent/ovf-env.xml": ovf}
