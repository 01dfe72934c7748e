"""Hotfixes for AgentBaker that this node was meant to get. What they mend does not run here."""

import json
from collections.abc import Iterator

from aks_node_agent.config.model import NodeConfig
from aks_node_agent.host.machine import Host

POINTER = "/opt/azure/containers/aks-node-controller-hotfix.json"
BINARY = "/opt/azure/containers/aks-node-controller-hotfix"
FEATURES = "/opt/azure/containers/enabled_features.sh"
_FEATURE = "ENABLE_PROVISIONING_HOTFIX"


def hotfix_warnings(host: Host, config: NodeConfig) -> list[str]:
    return [
        f"a hotfix for AgentBaker is not applied, because the agent provisions this node: {name}"
        for name in _hotfixes(host, config)
    ]


def _hotfixes(host: Host, config: NodeConfig) -> Iterator[str]:
    if versions := _versions(host.files.text(POINTER)):
        yield f"{versions}, in {POINTER}"
    if host.files.exists(BINARY):
        yield BINARY
    switched_on = f"{_FEATURE}=true" in host.files.text(FEATURES).splitlines()
    if switched_on or config.enabled_features.get(_FEATURE) == "true":
        yield f"whichever {_FEATURE} would fetch"


def _versions(pointer: str) -> str:
    try:
        asked = json.loads(pointer.strip() or "{}")
        binaries = (asked.get("hotfixes") or {}).values() or [asked.get("version")]
        scripts = asked.get("scripts_version")
    except (ValueError, AttributeError):
        return "one that cannot be read"
    names = [f"version {version}" for version in binaries if version]
    return ", ".join([*names, f"scripts {scripts}"] if scripts else names)
