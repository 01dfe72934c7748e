from collections.abc import Callable, Iterable
from dataclasses import dataclass

from aks_node_agent.config.model import NodeConfig
from aks_node_agent.engine.outline import Item, Outline
from aks_node_agent.host.facts import Facts


@dataclass(frozen=True)
class Phase:
    """`steps` changes nothing. It is also called before the first phase, and for previews.

    So a Failure that it raises refuses the payload before any change, and it must not count on
    an earlier phase having run: what depends on that belongs in a step.
    """

    name: str
    steps: Callable[[NodeConfig, Facts], Iterable[Item]]

    def outline(self, config: NodeConfig, facts: Facts) -> Outline:
        return Outline.of(self.name, self.steps(config, facts))
