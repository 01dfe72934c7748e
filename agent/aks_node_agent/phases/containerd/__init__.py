"""Phase 2: containerd is configured, running and answering."""

from collections.abc import Iterator

from aks_node_agent.config.model import NodeConfig
from aks_node_agent.engine.outline import Item
from aks_node_agent.host.facts import Facts
from aks_node_agent.phases.containerd import cgroups, cni, images, mirrors, service, settings


def steps(config: NodeConfig, facts: Facts) -> Iterator[Item]:
    yield from cni.steps(config, facts)
    yield from settings.steps(config, facts)
    yield from mirrors.steps(config, facts)
    yield from cgroups.steps(config, facts)
    yield from service.steps(config, facts)
    yield from images.steps(config, facts)
