"""What differs between the distributions that AKS images are built on."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Distro:
    family: Literal["ubuntu", "azurelinux"]
    ssh_unit: str
    trust_anchors: str
    """The directory in which added root certificates go."""
    custom_anchors: str
    """Where an AKS image's update_certs.service copies the certificates of /opt/certs."""
    update_trust: tuple[str, ...]
    trust_bundle: str
    package_suffix: str
    realm_packages: tuple[str, ...]
    primary_network: str
    """The name of the networkd file that cloud-init's configuration of eth0 becomes."""
    nic_metric: int
    """Secondary NIC i gets this plus 100 i, which ranks its routes below the primary's."""
    upgrade_timers: tuple[str, ...]
    rival_upgrade_timers: tuple[str, ...] = ()
    apt: bool = False
    """Else dnf, which takes its proxy from the environment."""
    bypass_resolver_stub: bool = False
    use_dhcp_domains: bool = False
    """networkd has to be told to; netplan does it unasked."""
    scripted_motd: bool = False
    deny_vulnerable_modules: bool = False
