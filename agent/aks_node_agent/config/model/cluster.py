"""The cluster that the node joins: its API server, credentials, cloud and network."""

from dataclasses import dataclass
from enum import Enum

from aks_node_agent.config.model.option import Form, option
from aks_node_agent.config.secret import Base64, Base64Secret, Secret
from aks_node_agent.config.text import split_port

HTTPS_PORT = 443


class VmType(Enum):
    UNSPECIFIED = 0
    STANDARD = 1
    VMSS = 2


class LoadBalancerSku(Enum):
    UNSPECIFIED = 0
    BASIC = 1
    STANDARD = 2


class BootstrappingAuthMethod(Enum):
    UNSPECIFIED = 0
    BOOTSTRAP_TOKEN = 1
    SECURE_TLS_BOOTSTRAPPING = 2
    ARC_MSI = 3
    AZURE_MSI = 4


class ClusterJoinMethod(Enum):
    UNSPECIFIED = 0
    GENERATE_CSR = 1
    USE_BOOTSTRAPPING_AUTH = 2


@dataclass(frozen=True)
class ApiServerConfig:
    api_server_public_key: Base64 = option(
        Base64(), "The API server's certificate.", "APISERVER_PUBLIC_KEY"
    )
    api_server_name: str = option(
        "",
        "The API server's host name or address, and its port if that is not 443.",
        "API_SERVER_NAME",
        form=Form.ENDPOINT,
    )

    @property
    def host(self) -> str:
        return split_port(self.api_server_name)[0]

    @property
    def port(self) -> int:
        return split_port(self.api_server_name)[1] or HTTPS_PORT


@dataclass(frozen=True)
class BootstrappingConfig:
    bootstrapping_auth_method: BootstrappingAuthMethod = option(
        BootstrappingAuthMethod.UNSPECIFIED,
        "How kubelet gets its first credential.",
        "ENABLE_SECURE_TLS_BOOTSTRAPPING",
    )
    cluster_join_method: ClusterJoinMethod = option(ClusterJoinMethod.UNSPECIFIED, "No effect.")
    tls_bootstrapping_token: Secret | None = option(
        None, "The bootstrap token.", "TLS_BOOTSTRAP_TOKEN", form=Form.WORD
    )
    secure_tls_bootstrapping_aad_resource: str | None = option(
        None,
        "The audience of the secure bootstrap client's token.",
        "SECURE_TLS_BOOTSTRAPPING_AAD_RESOURCE",
        form=Form.WORD,
    )
    secure_tls_bootstrapping_user_assigned_identity_id: str | None = option(
        None,
        "The identity that the secure bootstrap client uses.",
        "SECURE_TLS_BOOTSTRAPPING_USER_ASSIGNED_IDENTITY_ID",
        form=Form.WORD,
    )
    secure_tls_bootstrapping_custom_client_download_url: str | None = option(
        None,
        "The URL of another build of the secure bootstrap client.",
        "CUSTOM_SECURE_TLS_BOOTSTRAPPING_CLIENT_DOWNLOAD_URL",
        form=Form.SOURCE,
    )
    secure_tls_bootstrapping_validate_kubeconfig_timeout: str | None = option(
        None,
        "The secure bootstrap client's timeout for checking an existing kubeconfig.",
        "SECURE_TLS_BOOTSTRAPPING_VALIDATE_KUBECONFIG_TIMEOUT",
        form=Form.DURATION,
    )
    secure_tls_bootstrapping_get_access_token_timeout: str | None = option(
        None,
        "The secure bootstrap client's timeout for getting an access token.",
        "SECURE_TLS_BOOTSTRAPPING_GET_ACCESS_TOKEN_TIMEOUT",
        form=Form.DURATION,
    )
    secure_tls_bootstrapping_get_instance_data_timeout: str | None = option(
        None,
        "The secure bootstrap client's timeout for getting instance data.",
        "SECURE_TLS_BOOTSTRAPPING_GET_INSTANCE_DATA_TIMEOUT",
        form=Form.DURATION,
    )
    secure_tls_bootstrapping_get_nonce_timeout: str | None = option(
        None,
        "The secure bootstrap client's timeout for getting a nonce.",
        "SECURE_TLS_BOOTSTRAPPING_GET_NONCE_TIMEOUT",
        form=Form.DURATION,
    )
    secure_tls_bootstrapping_get_attested_data_timeout: str | None = option(
        None,
        "The secure bootstrap client's timeout for getting attested data.",
        "SECURE_TLS_BOOTSTRAPPING_GET_ATTESTED_DATA_TIMEOUT",
        form=Form.DURATION,
    )
    secure_tls_bootstrapping_get_credential_timeout: str | None = option(
        None,
        "The secure bootstrap client's timeout for getting the credential.",
        "SECURE_TLS_BOOTSTRAPPING_GET_CREDENTIAL_TIMEOUT",
        form=Form.DURATION,
    )


@dataclass(frozen=True)
class AuthConfig:
    tenant_id: str = option("", "The Entra tenant. It has no default.", "TENANT_ID")
    subscription_id: str = option("", "The subscription. Default: from IMDS.", "SUBSCRIPTION_ID")
    service_principal_id: str = option(
        "", "The service principal's client id.", "SERVICE_PRINCIPAL_CLIENT_ID"
    )
    service_principal_secret: Base64Secret = option(
        Base64Secret(), "The service principal's secret.", "SERVICE_PRINCIPAL_FILE_CONTENT"
    )
    assigned_identity_id: str = option(
        "", "The client id of kubelet's managed identity.", "USER_ASSIGNED_IDENTITY_ID"
    )
    use_managed_identity_extension: bool = option(
        False, "Sign in with a managed identity.", "USE_MANAGED_IDENTITY_EXTENSION"
    )


@dataclass(frozen=True)
class ClusterNetworkConfig:
    vnet_name: str = option("", "The virtual network.", "VIRTUAL_NETWORK")
    vnet_resource_group: str = option(
        "", "The virtual network's resource group.", "VIRTUAL_NETWORK_RESOURCE_GROUP"
    )
    subnet: str = option("", "The node's subnet.", "SUBNET")
    security_group_name: str = option("", "The network security group.", "NETWORK_SECURITY_GROUP")
    route_table: str = option("", "The route table.", "ROUTE_TABLE")
    core_dns_service_ip: str = option(
        "",
        "The cluster's DNS service, for pods and localdns. Default: 10.0.0.10.",
        form=Form.ADDRESS,
    )


@dataclass(frozen=True)
class LoadBalancerConfig:
    load_balancer_sku: LoadBalancerSku = option(
        LoadBalancerSku.UNSPECIFIED, "The load balancer's SKU.", "LOAD_BALANCER_SKU"
    )
    exclude_master_from_standard_load_balancer: bool | None = option(
        None,
        "Keep control plane nodes out of the backend pool. Default: true.",
        "EXCLUDE_MASTER_FROM_STANDARD_LB",
    )
    max_load_balancer_rule_count: int | None = option(
        None, "The maximum number of rules. Default: 148.", "MAXIMUM_LOADBALANCER_RULE_COUNT"
    )
    disable_outbound_snat: bool = option(
        False, "Turn outbound SNAT off.", "LOAD_BALANCER_DISABLE_OUTBOUND_SNAT"
    )


@dataclass(frozen=True)
class CloudProviderConfig:
    backoff: bool | None = option(
        None, "Retry failed Azure calls. Default: true.", "CLOUDPROVIDER_BACKOFF"
    )
    backoff_mode: str = option(
        "", "The retry algorithm. Default: v2.", "CLOUDPROVIDER_BACKOFF_MODE"
    )
    backoff_retries: int | None = option(
        None, "Retries per call. Default: 6.", "CLOUDPROVIDER_BACKOFF_RETRIES"
    )
    backoff_exponent: float | None = option(
        None, "The backoff exponent; not used in mode v2.", "CLOUDPROVIDER_BACKOFF_EXPONENT"
    )
    backoff_duration: int | None = option(
        None, "The first wait, in seconds. Default: 5.", "CLOUDPROVIDER_BACKOFF_DURATION"
    )
    backoff_jitter: float | None = option(
        None, "The backoff jitter; not used in mode v2.", "CLOUDPROVIDER_BACKOFF_JITTER"
    )
    rate_limit: bool | None = option(
        None, "Limit the rate of Azure calls. Default: true.", "CLOUDPROVIDER_RATELIMIT"
    )
    rate_limit_qps: float | None = option(
        None, "Reads per second. Default: 10.", "CLOUDPROVIDER_RATELIMIT_QPS"
    )
    rate_limit_qps_write: float | None = option(
        None, "Writes per second. Default: 10.", "CLOUDPROVIDER_RATELIMIT_QPS_WRITE"
    )
    rate_limit_bucket: int | None = option(
        None, "The largest burst of reads. Default: 100.", "CLOUDPROVIDER_RATELIMIT_BUCKET"
    )
    rate_limit_bucket_write: int | None = option(
        None, "The largest burst of writes. Default: 100.", "CLOUDPROVIDER_RATELIMIT_BUCKET_WRITE"
    )


@dataclass(frozen=True)
class ClusterConfig:
    cluster_network_config: ClusterNetworkConfig = option(
        ClusterNetworkConfig(), "The Azure network."
    )
    load_balancer_config: LoadBalancerConfig = option(LoadBalancerConfig(), "The load balancer.")
    resource_group: str = option(
        "", "The node's resource group. Default: from IMDS.", "RESOURCE_GROUP"
    )
    location: str = option("", "The region. Default: from IMDS.", "LOCATION")
    vm_type: VmType = option(
        VmType.UNSPECIFIED, "Whether nodes are single VMs or a scale set.", "VM_TYPE"
    )
    primary_availability_set: str = option(
        "", "The first pool's availability set.", "PRIMARY_AVAILABILITY_SET"
    )
    primary_scale_set: str = option("", "The first pool's scale set.", "PRIMARY_SCALE_SET")
    use_instance_metadata: bool = option(
        False, "Let the cloud provider ask IMDS.", "USE_INSTANCE_METADATA"
    )
    cloud_provider_config: CloudProviderConfig = option(
        CloudProviderConfig(), "Retries and rate limits."
    )


@dataclass(frozen=True)
class CustomCloudConfig:
    custom_cloud_env_name: str = option(
        "", "`akscustom` makes this a custom cloud.", "IS_CUSTOM_CLOUD"
    )
    repo_depot_endpoint: str = option(
        "", "The custom cloud's package mirror.", "REPO_DEPOT_ENDPOINT", form=Form.WORD
    )
    custom_env_json_content: Base64 = option(
        Base64(), "The custom cloud's endpoints.", "CUSTOM_ENV_JSON", form=Form.JSON
    )
    container_registry_dns_suffix: str = option(
        "",
        "The domain of the custom cloud's container registries.",
        "AKS_CUSTOM_CLOUD_CONTAINER_REGISTRY_DNS_SUFFIX",
        form=Form.WORD,
    )


@dataclass(frozen=True)
class ServiceAccountImagePullProfile:
    enabled: bool = option(
        False, "Pull images with the pod's service account.", "SERVICE_ACCOUNT_IMAGE_PULL_ENABLED"
    )
    default_client_id: str = option(
        "",
        "The identity for service accounts that do not name one.",
        "SERVICE_ACCOUNT_IMAGE_PULL_DEFAULT_CLIENT_ID",
        form=Form.WORD,
    )
    default_tenant_id: str = option(
        "",
        "The default identity's tenant.",
        "SERVICE_ACCOUNT_IMAGE_PULL_DEFAULT_TENANT_ID",
        form=Form.WORD,
    )
    local_authority_sni: str = option(
        "",
        "The server name of the token endpoint.",
        "IDENTITY_BINDINGS_LOCAL_AUTHORITY_SNI",
        form=Form.WORD,
    )
