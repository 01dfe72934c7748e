"""azure.json, from which kubelet's helpers and the cluster's drivers learn of Azure."""

import json
from collections.abc import Iterator
from enum import Enum
from typing import TypeVar

from aks_node_agent.config.model import NodeConfig
from aks_node_agent.engine.outline import Item
from aks_node_agent.host.facts import Facts
from aks_node_agent.phases import cluster
from aks_node_agent.steps.file import File

AZURE_JSON = "/etc/kubernetes/azure.json"
T = TypeVar("T")


def steps(config: NodeConfig, facts: Facts) -> Iterator[Item]:
    settings = _identity(config, facts) | _resources(config, facts) | _call_limits(config)
    settings |= {"providerVaultName": "", "providerKeyName": "k8s", "providerKeyVersion": ""}
    yield File(AZURE_JSON, json.dumps(settings, indent=4) + "\n", 0o600, secret=True)
    if cluster.is_custom_cloud(config):
        endpoints = config.custom_cloud_config.custom_env_json_content.decoded()
        yield File(cluster.CUSTOM_CLOUD_FILE, endpoints, 0o600)


def _identity(config: NodeConfig, facts: Facts) -> dict[str, object]:
    auth, instance = config.auth_config, facts.instance
    return {
        "cloud": cluster.cloud_name(config, facts),
        "tenantId": auth.tenant_id,
        "subscriptionId": auth.subscription_id or (instance.subscription_id if instance else ""),
        "aadClientId": auth.service_principal_id,
        "aadClientSecret": auth.service_principal_secret.decoded().decode(errors="replace"),
        "useManagedIdentityExtension": auth.use_managed_identity_extension,
        "userAssignedIdentityID": auth.assigned_identity_id,
    }


def _resources(config: NodeConfig, facts: Facts) -> dict[str, object]:
    azure, instance = config.cluster_config, facts.instance
    network, balancer = azure.cluster_network_config, azure.load_balancer_config
    exclude_master = balancer.exclude_master_from_standard_load_balancer
    return {
        "resourceGroup": azure.resource_group or (instance.resource_group if instance else ""),
        "location": cluster.location(config, facts),
        "vmType": _word(azure.vm_type),
        "primaryAvailabilitySetName": azure.primary_availability_set,
        "primaryScaleSetName": azure.primary_scale_set,
        "useInstanceMetadata": azure.use_instance_metadata,
        "subnetName": network.subnet,
        "securityGroupName": network.security_group_name,
        "vnetName": network.vnet_name,
        "vnetResourceGroup": network.vnet_resource_group,
        "routeTableName": network.route_table,
        "loadBalancerSku": _word(balancer.load_balancer_sku),
        "disableOutboundSNAT": balancer.disable_outbound_snat,
        "excludeMasterFromStandardLB": _or(exclude_master, True),
        "maximumLoadBalancerRuleCount": _or(balancer.max_load_balancer_rule_count, 148),
    }


def _call_limits(config: NodeConfig) -> dict[str, object]:
    calls = config.cluster_config.cloud_provider_config
    limits = {
        "Backoff": _or(calls.backoff, True),
        "BackoffMode": calls.backoff_mode or "v2",
        "BackoffRetries": _or(calls.backoff_retries, 6),
        "BackoffDuration": _or(calls.backoff_duration, 5),
        "RateLimit": _or(calls.rate_limit, True),
        "RateLimitQPS": _or(calls.rate_limit_qps, 10),
        "RateLimitBucket": _or(calls.rate_limit_bucket, 100),
        "RateLimitQPSWrite": _or(calls.rate_limit_qps_write, 10),
        "RateLimitBucketWrite": _or(calls.rate_limit_bucket_write, 100),
    }
    if limits["BackoffMode"] != "v2":
        limits["BackoffExponent"] = calls.backoff_exponent or 0
        limits["BackoffJitter"] = calls.backoff_jitter or 0
    return {f"cloudProvider{name}": value for name, value in limits.items()}


def _or(stated: T | None, default: T) -> T:
    """A stated 0 or false is kept."""
    return default if stated is None else stated


def _word(choice: Enum) -> str:
    return choice.name.lower() if choice.value else ""
