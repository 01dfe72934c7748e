"""The DRA driver, which needs kubelet's credential and so starts in `join`."""

from collections.abc import Iterator

from aks_node_agent.config.failure import ExitCode
from aks_node_agent.config.model import NodeConfig
from aks_node_agent.engine.outline import Item
from aks_node_agent.host.facts import Facts
from aks_node_agent.phases.gpu.intent import Advertiser, advertiser
from aks_node_agent.steps.unit import Unit, files_of

UNIT = Advertiser.DRA_DRIVER.unit


def after_kubelet(config: NodeConfig, facts: Facts) -> Iterator[Item]:
    if advertiser(config, facts) is Advertiser.DRA_DRIVER:
        yield Unit(UNIT, follows=files_of(UNIT), code=ExitCode.DRA_DRIVER_START)
