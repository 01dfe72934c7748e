"""kubenet's promiscuous bridge hands a pod some packets twice, unless a rule drops the copy."""

from collections.abc import Iterator
from dataclasses import replace
from importlib import resources

from aks_node_agent.config.model import NodeConfig
from aks_node_agent.engine.outline import Item
from aks_node_agent.phases.cluster import uses_kubenet_bridge
from aks_node_agent.phases.containerd.cni import BRIDGE
from aks_node_agent.steps.file import File
from aks_node_agent.steps.unit import Unit, files_of
from aks_node_agent.steps.unit_file import command_line, unit_file

_UNIT = "ensure-no-dup.service"
_SCRIPT = "/opt/azure/containers/drop-bridge-duplicates.sh"


def files(config: NodeConfig) -> Iterator[Item]:
    if not uses_kubenet_bridge(config):
        return
    script = resources.files(__package__) / "drop-bridge-duplicates.sh"
    yield File(_SCRIPT, script.read_bytes(), 0o755)
    sections = {
        "Unit": {"Description": "Drop duplicate packets on kubenet's bridge"},
        "Service": {
            # No oneshot: the bridge comes with the first pod, and nothing should wait for that.
            "ExecStart": command_line(_SCRIPT, BRIDGE),
            "RemainAfterExit": "yes",
            "Restart": "on-failure",
            "RestartSec": "10",
        },
        "Install": {"WantedBy": "multi-user.target"},
    }
    # An AKS image has a unit of this name, which cannot be enabled.
    yield replace(unit_file(_UNIT, sections), keep_original=True)


def start(config: NodeConfig) -> Iterator[Item]:
    if uses_kubenet_bridge(config):
        yield Unit(_UNIT, follows=(*files_of(_UNIT), f"file:{_SCRIPT}"))
