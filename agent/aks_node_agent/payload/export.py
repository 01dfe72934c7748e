"""A NodeConfig as AKSNodeConfig v1 JSON, and what that form cannot hold."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from enum import Enum
from typing import Any

from aks_node_agent.config.model import (
    Carried,
    KubeletConfigFileConfig,
    NodeConfig,
    sysctl_settings,
)
from aks_node_agent.config.model.option import is_message, stated
from aks_node_agent.config.model.views import hide_url_secrets
from aks_node_agent.config.secret import HIDDEN, Base64, Secret
from aks_node_agent.payload.dialects.cse_files import parse_json_object
from aks_node_agent.payload.dialects.protojson import structure
from aks_node_agent.payload.dialects.scalars import enum_name
from aks_node_agent.payload.findings import Finding, shortened, warning

# Every node gets these, whatever its payload says.
_FIXED_SYSCTLS = {
    "net.ipv4.tcp_retries2": "8",
    "net.core.message_burst": "80",
    "net.core.message_cost": "40",
    "net.ipv4.ip_local_reserved_ports": "65330",
}


def as_json(config: NodeConfig, *, show_secrets: bool) -> dict[str, Any]:
    version = "v1" if config.version in ("", "v0") else config.version
    tree: dict[str, Any] = _plain(replace(config, version=version, carried=Carried()), show_secrets)
    return tree


def _plain(value: Any, show_secrets: bool) -> Any:
    if is_message(type(value)):
        return {option.name: _plain(member, show_secrets) for option, member in stated(value)}
    match value:
        case Secret():
            return value.reveal() if show_secrets or not value else HIDDEN
        case Base64():
            return value.encoded
        case Enum():
            return enum_name(value)
        case Mapping():
            return {key: _plain(member, show_secrets) for key, member in value.items()}
        case tuple():
            return [_plain(member, show_secrets) for member in value]
        case float() if value.is_integer() and abs(value) < 2**53:
            return int(value)
        case str() if not show_secrets:
            return hide_url_secrets(value)
    return value


def losses(config: NodeConfig) -> Iterator[Finding]:
    """A warning for each part of the payload that `as_json` leaves out."""
    for declared, _ in stated(config.carried):
        name = declared.variable or f"carried.{declared.name}"
        if (parts := _lost_parts(config, declared.name)) is None:
            yield warning(name, "inexpressible", "AKSNodeConfig has no field for this; left out")
        elif parts:
            message = f"AKSNodeConfig has no field for {', '.join(map(shortened, parts))}; left out"
            yield warning(name, "inexpressible", message)
    if config.gpu_config.mig_profiles:
        message = "is kept, but is no AKSNodeConfig field: only this agent reads it"
        hint = "Use mig_profile_layout."
        yield warning("gpu_config.mig_profiles", "inexpressible", message, hint)


def _lost_parts(config: NodeConfig, field: str) -> list[str] | None:
    """The settings of a carried file that no field holds. None where the whole is lost."""
    with contextlib.suppress(ValueError):
        if field == "sysctl_content":
            kept = _FIXED_SYSCTLS | sysctl_settings(replace(config, carried=Carried()))
            return [key for key, value in sysctl_settings(config).items() if value != kept.get(key)]
        if field == "kubelet_config_file" and (
            whole := parse_json_object(config.carried.kubelet_config_file.decoded())
        ):
            return [finding.path for finding in structure(whole, KubeletConfigFileConfig)[1]]
    return None
