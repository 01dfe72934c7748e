"""What the four GPU phases share, and what the other phases need to know of them."""

from aks_node_agent.phases.gpu.dra import after_kubelet
from aks_node_agent.phases.gpu.intent import node_labels, skipped_by_tag, wants_nvidia

__all__ = ["after_kubelet", "node_labels", "skipped_by_tag", "wants_nvidia"]
