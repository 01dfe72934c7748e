"""Registries that stand in for Microsoft's. containerd reads these files at each pull."""

from collections.abc import Iterator

from aks_node_agent.config.model import NodeConfig
from aks_node_agent.engine.outline import Item
from aks_node_agent.host.facts import Facts
from aks_node_agent.phases.cluster import CHINA, cloud_name, isolated_registry, microsoft_registry
from aks_node_agent.steps.file import File

DIRECTORY = "/etc/containerd/certs.d"
CHINA_REGISTRY = "mcr.azure.cn"
OLD_CHINA_REGISTRY = "mcr.azk8s.cn"


def steps(config: NodeConfig, facts: Facts) -> Iterator[Item]:
    if registry := isolated_registry(config):
        server, _, path = registry.partition("/")
        url = f"https://{server}/v2/{path}".rstrip("/")
        yield _mirror(microsoft_registry(config), url, override_path=True)
    elif cloud_name(config, facts) == CHINA:
        header = {"X-Forwarded-For": [OLD_CHINA_REGISTRY]}
        yield _mirror(OLD_CHINA_REGISTRY, f"https://{CHINA_REGISTRY}", header=header)


def _mirror(registry: str, url: str, **settings: object) -> File:
    import tomli_w

    hosts = {"host": {url: {"capabilities": ["pull", "resolve"], **settings}}}
    return File(f"{DIRECTORY}/{registry.partition('/')[0]}/hosts.toml", tomli_w.dumps(hosts))
