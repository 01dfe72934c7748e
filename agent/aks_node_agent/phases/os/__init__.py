"""Phase 1: the operating system."""

from aks_node_agent.config.model import NodeConfig
from aks_node_agent.engine.outline import Item
from aks_node_agent.host.facts import Facts

TRUST_STORE_KEYS = ("action:platform-roots", "action:trust-store")
PROXY_KEYS = ("file:/etc/systemd/system.conf.d/proxy.conf",)


def node_labels(config: NodeConfig, facts: Facts) -> dict[str, str]:
    exported = config.local_dns_profile.enable_local_dns and facts.image_has_unit(
        "localdns-exporter.socket"
    )
    return {"kubernetes.azure.com/localdns-exporter": "enabled"} if exported else {}


def after_kubelet(config: NodeConfig, facts: Facts) -> list[Item]:
    return []
