"""On Azure Linux, the driver is a package built for each kernel."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.config.model import NodeConfig
from aks_node_agent.engine.outline import Item
from aks_node_agent.host.facts import SIGNATURE, Facts
from aks_node_agent.host.machine import Host
from aks_node_agent.host.packages import Dnf
from aks_node_agent.phases.cluster import version_numbers
from aks_node_agent.phases.gpu_driver.driver import KEY, Driver, Installation
from aks_node_agent.phases.gpu_driver.flavour import Flavour
from aks_node_agent.steps.action import Action
from aks_node_agent.steps.file import File

_TOOLKIT = (
    "libnvidia-container1",
    "libnvidia-container-tools",
    "nvidia-container-toolkit-base",
    "nvidia-container-toolkit",
)
_LINK_DEVICES = ("/usr/bin/nvidia-ctk", "system", "create-dev-char-symlinks", "--create-all")


def driver(config: NodeConfig, facts: Facts, flavour: Flavour) -> Iterator[Item]:
    if flavour.name == "grid-v20":
        raise Failure(
            "this VM size needs the grid-v20 driver, which Azure Linux does not have",
            ExitCode.GPU_DRIVER_UNSUPPORTED,
            hint="Use Ubuntu.",
        )
    yield DriverPackage(
        flavour=flavour,
        enforce=config.gpu_config.config_gpu_driver,
        installable=facts.arch == "amd64",
        kernel=facts.kernel,
    )
    # Without links in /dev/char, each `daemon-reload` takes the GPUs away from running containers.
    match = 'ACTION=="add", DEVPATH=="/bus/pci/drivers/nvidia"'
    rule = File(
        "/etc/udev/rules.d/71-nvidia-dev-char.rules",
        f'# {SIGNATURE}\n{match}, RUN+="{" ".join(_LINK_DEVICES)}"\n',
    )
    yield rule
    yield Action(
        "nvidia-dev-char",
        "link the GPUs in /dev/char",
        lambda host: host.run(*_LINK_DEVICES),
        follows=(KEY, rule.key),
        code=ExitCode.GPU_DRIVER_START,
    )


@dataclass(frozen=True, kw_only=True)
class DriverPackage(Driver):
    kernel: str

    @property
    def package(self) -> str:
        if self.flavour.kind == "grid":
            return "nvidia-vgpu-guest-driver"
        return "cuda-open" if self.flavour.open_modules else "cuda"

    def is_wanted_build(self, host: Host, last: Installation | None) -> bool:
        return self._fits_kernel(Dnf(host).version(self.package) or "")

    def install(self, host: Host, *, interrupted: bool) -> None:
        dnf = Dnf(host)
        try:
            if not (builds := list(filter(self._fits_kernel, dnf.available(self.package)))):
                raise Failure(
                    f"no {self.package} package is built for kernel {self.kernel}",
                    ExitCode.GPU_DRIVER_PACKAGE_MISSING,
                    hint="Use a newer node image.",
                )
            # rpm counts a package as installed before its scripts have run.
            begun = list(filter(dnf.version, (self.package, *_TOOLKIT))) if interrupted else []
            dnf.install(f"{self.package}-{max(builds, key=version_numbers)}", *_TOOLKIT)
            if begun:
                dnf.reinstall(*begun)
        except Failure as failure:
            failure.code = failure.code or ExitCode.PACKAGE_INSTALL
            raise

    def _fits_kernel(self, version: str) -> bool:
        """A build for kernel 6.6.96.2-1.azl3 is versioned like 580.105.08-1_6.6.96.2.1.azl3."""
        return bool(re.search(rf"_{re.escape(self.kernel.replace('-', '.'))}(\.|$)", version))
