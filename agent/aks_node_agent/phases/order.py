"""The phases in their order. kubelet starts last, so a node never reboots under its pods."""

from aks_node_agent.phases import (
    containerd,
    fabric_manager,
    gpu_driver,
    gpu_services,
    join,
    kubelet,
    mig,
    os,
)
from aks_node_agent.phases.phase import Phase

OS = Phase("os", os.steps)
MIG = Phase("mig", mig.steps)
GPU_PHASES = (
    Phase("gpu-driver", gpu_driver.steps),
    Phase("fabric-manager", fabric_manager.steps),
    MIG,
    Phase("gpu-services", gpu_services.steps),
)
PHASES = (
    OS,
    Phase("containerd", containerd.steps),
    Phase("kubelet", kubelet.steps),
    *GPU_PHASES,
    Phase("join", join.steps),
)
