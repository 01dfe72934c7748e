"""One module per distribution, and the choice between them."""

from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.host.distros.azurelinux import AZURE_LINUX
from aks_node_agent.host.distros.distro import Distro
from aks_node_agent.host.distros.ubuntu import UBUNTU
from aks_node_agent.host.machine import Host

__all__ = ["AZURE_LINUX", "UBUNTU", "Distro", "distro_of", "os_release"]

_BY_ID = {"ubuntu": UBUNTU, "debian": UBUNTU, "azurelinux": AZURE_LINUX}


def os_release(host: Host) -> dict[str, str]:
    pairs = (line.partition("=") for line in host.files.text("/etc/os-release").splitlines())
    return {name: value.strip("\"'") for name, _, value in pairs}


def distro_of(host: Host) -> Distro:
    name = os_release(host).get("ID", "")
    if name not in _BY_ID:
        raise Failure(
            f"this operating system ({name or 'no ID in /etc/os-release'}) is not supported",
            ExitCode.BAD_INPUT,
            hint="Use Ubuntu, Debian or Azure Linux.",
        )
    return _BY_ID[name]
