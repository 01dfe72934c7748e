"""Which of NVIDIA's drivers a VM size takes."""

import re
from dataclasses import dataclass

from aks_node_agent.config.model import NodeConfig
from aks_node_agent.host.facts import Facts
from aks_node_agent.phases.gpu import intent

_BY_SIZE = {
    "grid-v20": r"nc\d+l?ds_xl_rtxpro6000bse_v6",
    "grid": r"nv\d+adm?s_a10_v5|nc\d+ads_a10_v4",
    "cuda": r"nc(?!.*_v).*",  # K80
}
# T4 and V100 sizes. The open kernel modules are for the A100 and later.
_PROPRIETARY_SIZES = r".*t4_v3.*|nd40rs_v2.*|nd40s_v3.*|nc.*s_v3.*"


@dataclass(frozen=True)
class Flavour:
    name: str
    open_modules: bool

    @property
    def kind(self) -> str:
        """`grid` for a vGPU guest, else `cuda`. Two kinds cannot share a machine."""
        return self.name.partition("-")[0]


def flavour_of(config: NodeConfig, facts: Facts) -> Flavour:
    size = intent.vm_size(config, facts).lower().removeprefix("standard_")
    by_size = (name for name, pattern in _BY_SIZE.items() if re.fullmatch(pattern, size))
    return Flavour(
        config.carried.gpu_driver_type or next(by_size, "cuda-lts"),
        open_modules=not re.fullmatch(_PROPRIETARY_SIZES, size),
    )
