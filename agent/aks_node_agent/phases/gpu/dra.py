"""The DRA driver, which needs kubelet's credential and so starts in `join`."""

from collections.abc import Iterator

from aks_node_agent.config.failure import ExitCode
from aks_node_agent.config.model import NodeConfig
from aks_node_agent.engine.outline import Item
from aks_node_agent.host.facts import Facts
from aks_node_agent.host.kubernetes import KUBECONFIG
from aks_node_agent.host.systemd import KUBELET_UNIT
from aks_node_agent.phases.gpu import units
from aks_node_agent.phases.gpu.intent import Advertiser, advertiser
from aks_node_agent.steps.unit import Unit, files_of
from aks_node_agent.steps.unit_file import command_line, drop_in


def after_kubelet(config: NodeConfig, facts: Facts) -> Iterator[Item]:
    if advertiser(config, facts) is not Advertiser.DRA_DRIVER:
        return
    command = command_line(
        "/usr/bin/gpu-kubelet-plugin",
        f"--kubeconfig={KUBECONFIG}",
        "--container-driver-root=/",
        "--image-name=",
        f"--node-name={facts.hostname.lower()}",
    )
    yield drop_in(
        units.DRA_DRIVER,
        "10-dra-driver-nvidia-gpu.conf",
        {
            "Unit": {"Requires": KUBELET_UNIT, "After": KUBELET_UNIT},
            "Service": {"ExecStart": ("", command)},
        },
    )
    yield Unit(units.DRA_DRIVER, follows=files_of(units.DRA_DRIVER), code=ExitCode.DRA_DRIVER_START)
