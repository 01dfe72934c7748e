"""Fields that a CSE command states only inside the whole files that it carries.

The files themselves are what a node gets. So whatever cannot be read here is no loss, and a
damaged file is left for validation to report.
"""

import contextlib
from dataclasses import replace
from typing import Any

from aks_node_agent.config.model import KubeletConfigFileConfig, NodeConfig, SysctlConfig
from aks_node_agent.config.model.views import parse_sysctls
from aks_node_agent.config.secret import Base64
from aks_node_agent.payload.dialects.protojson import spellings_in, structure
from aks_node_agent.payload.findings import BadPayload
from aks_node_agent.payload.syntax.tree import parse_json

_PAUSE_IMAGE_KEYS = (
    ("plugins", "io.containerd.grpc.v1.cri", "sandbox_image"),
    ("plugins", "io.containerd.cri.v1.images", "pinned_images", "sandbox"),
)


def with_fields_of_files(config: NodeConfig) -> NodeConfig:
    containerd = parse_toml(_content(config.carried.containerd_config)) or {}
    pause_images = (_text_at(containerd, keys) for keys in _PAUSE_IMAGE_KEYS)
    return replace(
        config,
        kube_binary_config=replace(
            config.kube_binary_config,
            pod_infra_container_image_url=next(filter(None, pause_images), ""),
        ),
        kubelet_config=replace(
            config.kubelet_config,
            kubelet_config_file_config=_kubelet_file(config),
            container_data_dir=_text_at(containerd, ("root",)),
        ),
        custom_linux_os_config=replace(
            config.custom_linux_os_config, sysctl_config=_sysctls(config.carried.sysctl_content)
        ),
    )


def parse_toml(content: bytes) -> dict[str, Any] | None:
    if not content:
        return {}
    import tomli

    try:
        return tomli.loads(content.decode())
    except (ValueError, RecursionError):
        return None


def parse_json_object(content: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, BadPayload):
        if isinstance(tree := parse_json(content.decode()), dict):
            return tree
    return None


def _kubelet_file(config: NodeConfig) -> KubeletConfigFileConfig:
    tree = parse_json_object(_content(config.carried.kubelet_config_file)) or {}
    known = {key: tree[key] for key in tree if key in spellings_in(KubeletConfigFileConfig)}
    settings, _ = structure(known, KubeletConfigFileConfig)
    # This one has a variable of its own as well.
    rotates = config.kubelet_config.kubelet_config_file_config.server_tls_bootstrap
    return replace(settings, server_tls_bootstrap=rotates or settings.server_tls_bootstrap)


def _sysctls(file: Base64) -> SysctlConfig:
    lines = parse_sysctls(_content(file).decode(errors="replace"))
    known: dict[str, Any] = {key: lines[key] for key in lines if key in spellings_in(SysctlConfig)}
    if reuse := known.get("net.ipv4.tcp_tw_reuse"):
        known["net.ipv4.tcp_tw_reuse"] = {"0": False, "1": True}.get(reuse)
    return structure(known, SysctlConfig)[0]


def _content(file: Base64) -> bytes:
    try:
        return file.decoded()
    except ValueError:
        return b""


def _text_at(tree: Any, keys: tuple[str, ...]) -> str:
    for key in keys:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree if isinstance(tree, str) else ""
