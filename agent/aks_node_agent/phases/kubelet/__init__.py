"""Phase 3: install and configure kubelet, without enabling or starting it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from aks_node_agent.config.model.node import NodeConfig
from aks_node_agent.engine.step import PlanItem, Step
from aks_node_agent.host.facts import Facts
from aks_node_agent.phases.kubelet import cluster_change, early_bootstrap, labels, resource_managers
from aks_node_agent.phases.kubelet.azure import cloud_provider_steps, credential_provider_steps
from aks_node_agent.phases.kubelet.binaries import binary_steps
from aks_node_agent.phases.kubelet.credentials import (
    credential_steps,
    secure_bootstrap_client,
    secure_bootstrap_steps,
)
from aks_node_agent.phases.kubelet.options import options_for
from aks_node_agent.phases.kubelet.service import service_steps
from aks_node_agent.phases.kubelet.serving import serving_certificate_steps


def steps(config: NodeConfig, facts: Facts) -> Iterator[PlanItem]:
    yield from _may_wait_for_join(config, binary_steps(config, facts))
    yield from _may_wait_for_join(config, credential_provider_steps(config, facts))
    yield from secure_bootstrap_client(config, facts)
    if config.pre_provision_only:
        return
    options = options_for(config, facts)
    yield resource_managers.note_policies(options)
    yield labels.note_labels(options)
    yield from cluster_change.prepare(config)
    yield from cloud_provider_steps(config, facts)
    yield from credential_steps(config, facts)
    yield from _may_wait_for_join(config, serving_certificate_steps(config, facts))
    yield from secure_bootstrap_steps(config, facts)
    yield from service_steps(config, facts)
    yield from early_bootstrap.steps(config, facts)


def _may_wait_for_join(config: NodeConfig, items: Iterable[PlanItem]) -> Iterator[PlanItem]:
    """Let the next phases go on while these steps' downloads or key are still on their way."""
    for item in items:
        if isinstance(item, Step) and not config.pre_provision_only:
            item = replace(item, needed_by="join")
        yield item
