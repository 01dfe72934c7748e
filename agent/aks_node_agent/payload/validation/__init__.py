"""Everything that can be judged from the payload alone. No message quotes a secret or a URL."""

from aks_node_agent.config.model import NodeConfig
from aks_node_agent.payload.findings import Finding
from aks_node_agent.payload.validation import cluster, forms, gpu, kubelet, system, unused


def check(config: NodeConfig) -> list[Finding]:
    malformed = list(forms.check(config))
    faulted = {finding.path for finding in malformed}
    others = [each for rules in (cluster, kubelet, system, gpu) for each in rules.check(config)]
    others += unused.check(config, faulted | {finding.path for finding in others})
    return malformed + [finding for finding in others if finding.path not in faulted]
