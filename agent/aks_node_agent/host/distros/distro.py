"""What differs between the distributions that AKS images are built on."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Distro:
    family: Literal["ubuntu", "azurelinux"]
    ssh_unit: str
    trust_anchors: str
    """The directory in which added root certificates go."""
    update_trust: tuple[str, ...]
    trust_bundle: str
    package_suffix: str
