"""Builds kubelet's flags, labels and configuration file from the payload and our defaults."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from aks_node_agent.config.model.node import NodeConfig
from aks_node_agent.config.model.views import kubelet_file_settings
from aks_node_agent.gpu.intent import gpu_labels
from aks_node_agent.host.facts import Facts
from aks_node_agent.host.kubernetes import KUBECONFIG
from aks_node_agent.payload.kubelet.labels import node_may_set
from aks_node_agent.payload.kubelet.stated import (
    CONFIG_FILE,
    ROTATION_FLAG,
    ROTATION_SETTING,
    rotation_is_asked_for,
    setting_at,
    stated_options,
)
from aks_node_agent.payload.kubelet.values import parse_pairs
from aks_node_agent.phases.cluster import kubernetes_from
from aks_node_agent.phases.containerd.service import CONTAINERD_SOCKET
from aks_node_agent.phases.containerd.settings import slice_of_daemons, uses_systemd_cgroups
from aks_node_agent.phases.kubelet.credentials import (
    BOOTSTRAP_KUBECONFIG,
    CLUSTER_CA,
    bootstrap_token,
)
from aks_node_agent.phases.kubelet.dns import add_dns_defaults
from aks_node_agent.phases.kubelet.serving import (
    SERVING_CERTIFICATE,
    SERVING_KEY,
    serving_is_rotated,
)
from aks_node_agent.phases.os.localdns import localdns_labels

DEFAULTS_NOTICE = "# For tools to read. kubelet's command is in `systemctl cat kubelet`.\n"
_SERVING_LABEL = "kubernetes.azure.com/kubelet-serving-ca"
_SERVING_FILES = (
    ("--tls-cert-file", "tlsCertFile", SERVING_CERTIFICATE),
    ("--tls-private-key-file", "tlsPrivateKeyFile", SERVING_KEY),
)

_Default = tuple[str, str, str]
"""A flag, its place in the configuration file if it has one, and its value."""

# Without a configuration file, kubelet's own defaults let anyone run commands in any pod.
_SECURE_DEFAULTS: tuple[_Default, ...] = (
    ("--anonymous-auth", "authentication.anonymous.enabled", "false"),
    ("--authentication-token-webhook", "authentication.webhook.enabled", "true"),
    ("--client-ca-file", "authentication.x509.clientCAFile", CLUSTER_CA),
    ("--authorization-mode", "authorization.mode", "Webhook"),
    ("--read-only-port", "readOnlyPort", "0"),
    ("--rotate-certificates", "rotateCertificates", "true"),
)


@dataclass
class Options:
    flags: dict[str, str]
    labels: dict[str, str]
    settings: dict[str, Any]
    """The configuration file. Empty when there is none."""
    warnings: list[str] = field(default_factory=list)
    restricted_labels: dict[str, str] = field(default_factory=dict)
    """The payload's labels that only the cluster's operator may set. kubelet would exit on them."""


def options_for(config: NodeConfig, facts: Facts) -> Options:
    stated = stated_options(config)
    add_dns_defaults(stated, config, facts)
    flags = stated.flags
    labels = localdns_labels(config, facts) | gpu_labels(config, facts)
    labels |= parse_pairs(flags.pop("--node-labels", ""))
    labels |= config.kubelet_config.kubelet_node_labels
    restricted = {name: labels.pop(name) for name in list(labels) if not node_may_set(name)}
    options = Options(flags, labels, stated.settings, stated.warnings, restricted)
    _warn_of_an_unused_file(options, config)
    _choose_serving_certificate(options, config, facts)
    for flag, place, value in _defaults(config, facts):
        # A flag overrides the file, so a default must yield to both.
        if setting_at(options.settings, place) is None:
            options.flags.setdefault(flag, value)
    return options


def _warn_of_an_unused_file(options: Options, config: NodeConfig) -> None:
    # A CSE command always carries the file, and rotation is asked for in it either way.
    unused = kubelet_file_settings(config).keys() - {ROTATION_SETTING}
    if unused and not options.settings and not config.carried.kubelet_config_file:
        options.warnings.append(
            "kubelet_config_file_config has no effect without enable_kubelet_config_file"
        )


def _choose_serving_certificate(options: Options, config: NodeConfig, facts: Facts) -> None:
    if not rotation_is_asked_for(config):
        return
    rotated = serving_is_rotated(config, facts)
    if options.settings:
        options.settings[ROTATION_SETTING] = rotated
    if ROTATION_FLAG in options.flags or not options.settings:
        options.flags[ROTATION_FLAG] = str(rotated).lower()
    if not rotated:
        options.labels.pop(_SERVING_LABEL, None)
        return
    options.labels[_SERVING_LABEL] = "cluster"
    for flag, setting, path in _SERVING_FILES:
        for given, name in ((options.flags, flag), (options.settings, setting)):
            if given.get(name) == path:
                del given[name]


def _defaults(config: NodeConfig, facts: Facts) -> Iterator[_Default]:
    yield from _SECURE_DEFAULTS
    yield "--v", "logging.verbosity", "2"
    yield "--volume-plugin-dir", "volumePluginDir", "/etc/kubernetes/volumeplugins"
    yield "--kubeconfig", "", KUBECONFIG
    if bootstrap_token(config):
        yield "--bootstrap-kubeconfig", "", BOOTSTRAP_KUBECONFIG
    if config.kubelet_config.enable_kubelet_config_file:
        yield "--config", "", CONFIG_FILE
    if not serving_is_rotated(config, facts):
        yield from _SERVING_FILES
    if kubernetes_from(config, 29) and (addresses := node_addresses(facts)):
        yield "--node-ip", "", ",".join(addresses)
    linux = config.custom_linux_os_config
    if linux.enable_swap_config and linux.swap_file_size > 0:
        yield "--fail-swap-on", "failSwapOn", "false"
    yield from _runtime_defaults(config, facts)


def _runtime_defaults(config: NodeConfig, facts: Facts) -> Iterator[_Default]:
    daemons = slice_of_daemons(config, facts)
    yield "--container-runtime-endpoint", "containerRuntimeEndpoint", f"unix://{CONTAINERD_SOCKET}"
    yield "--runtime-request-timeout", "runtimeRequestTimeout", "15m"
    yield "--runtime-cgroups", "", f"/{daemons}/containerd.service"
    if uses_systemd_cgroups(config, facts):
        yield "--cgroup-driver", "cgroupDriver", "systemd"
    if not kubernetes_from(config, 27):
        yield "--container-runtime", "", "remote"


def node_addresses(facts: Facts) -> list[str]:
    """Return the primary NIC's first IPv4 address and first IPv6 address."""
    nics = facts.instance.nics if facts.instance else ()
    return [*nics[0].ipv4[:1], *nics[0].ipv6[:1]] if nics else []
