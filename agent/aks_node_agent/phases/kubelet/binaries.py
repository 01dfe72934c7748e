"""kubelet and kubectl, in exactly the version that was asked for."""

import re
from collections.abc import Callable, Iterator

from aks_node_agent.config.failure import ExitCode
from aks_node_agent.config.model import NodeConfig
from aks_node_agent.engine.outline import Item
from aks_node_agent.host.facts import Facts
from aks_node_agent.host.http import file_name
from aks_node_agent.host.machine import Host
from aks_node_agent.phases import cluster
from aks_node_agent.steps.artifact import Artifact
from aks_node_agent.steps.file import Directory
from aks_node_agent.steps.sources import InRegistry, InRepository, OnImage, Program, Source

KUBELET = "/opt/bin/kubelet"
_TOOLS = {"kubelet": ExitCode.KUBELET_INSTALL, "kubectl": ExitCode.KUBECTL_INSTALL}
_PRIVATE_BUILDS = "/opt/kubernetes/downloads/private-packages"
_PACKAGED_FROM = 34


def steps(config: NodeConfig, facts: Facts) -> Iterator[Item]:
    yield Directory("/etc/kubernetes/manifests")
    version = config.kubernetes_version.removeprefix("v")
    files = {f"bin/{tool}": f"/opt/bin/{tool}" for tool in _TOOLS}
    if special := _special_build(config, facts):
        yield Artifact("Kubernetes", files, [special], code=ExitCode.KUBERNETES_INSTALL)
        return
    archives = _node_archives(version, config, facts)
    sources = {tool: _sources_of(tool, version, config, facts) for tool in _TOOLS}
    if not any(sources.values()):
        # One pass over the archive gives both.
        yield Artifact(
            f"Kubernetes {version}",
            files,
            archives,
            present=_image_has(version, *_TOOLS),
            hint="Set kube_binary_config.kube_binary_url.",
            code=ExitCode.KUBERNETES_INSTALL,
        )
        return
    for tool, code in _TOOLS.items():
        yield Artifact(
            f"{tool} {version}",
            {f"bin/{tool}": f"/opt/bin/{tool}"},
            [*sources[tool], *archives],
            present=_image_has(version, tool),
            hint="Set kube_binary_config.kube_binary_url.",
            code=code,
        )


def cached_packages(name: str, version: str, facts: Facts) -> list[Source]:
    """The image's packages of a version, newest first. `1.34.1` does not match 1.34.10."""
    wanted = re.compile(rf"/{name}[-_]{re.escape(version)}(?!\d)[^/]*$")
    paths = facts.glob(f"/opt/{name}/downloads/*{facts.distro.package_suffix}")
    matching = sorted(filter(wanted.search, paths), key=cluster.version_numbers, reverse=True)
    return [OnImage(path) for path in matching]


def registry_package(
    name: str, version: str, config: NodeConfig, facts: Facts, code: ExitCode
) -> Source:
    system = f"{facts.distro.family} {facts.os_version}"
    return InRegistry(
        f"{cluster.isolated_registry(config)}/aks/packages/kubernetes/{name}:v{version}",
        cluster.registry_identity(config, facts),
        platform=f"linux/{facts.arch}:{system}",
        code=code,
    )


def _special_build(config: NodeConfig, facts: Facts) -> Source | None:
    urls = config.kube_binary_config
    if urls.custom_kube_binary_url:
        return _source_at(urls.custom_kube_binary_url, config, facts)
    name = file_name(urls.private_kube_binary_url)
    path = f"{_PRIVATE_BUILDS}/{name}"
    return OnImage(path) if name and facts.exists(path) else None


def _sources_of(tool: str, version: str, config: NodeConfig, facts: Facts) -> list[Source]:
    copies = (f"{directory}/{tool}-{version}" for directory in ("/opt/bin", "/usr/local/bin"))
    sources = [*map(Program, filter(facts.exists, copies)), *cached_packages(tool, version, facts)]
    if cluster.kubernetes_from(config, _PACKAGED_FROM):
        if cluster.isolated_registry(config):
            code = ExitCode.REGISTRY_PULL_KUBERNETES
            sources.append(registry_package(tool, version, config, facts, code))
        elif not config.kube_binary_config.kube_binary_url:
            sources.append(InRepository(tool, f"{version}-*", code=_TOOLS[tool]))
    return sources


def _node_archives(version: str, config: NodeConfig, facts: Facts) -> list[Source]:
    address = config.kube_binary_config.kube_binary_url
    if (registry := cluster.isolated_registry(config)) and (not address or "://" in address):
        tag = f"v{version}-linux-{facts.arch}"
        address = f"{registry}/oss/binaries/kubernetes/kubernetes-node:{tag}"
    return [_source_at(address, config, facts)] if address else []


def _source_at(address: str, config: NodeConfig, facts: Facts) -> Source:
    codes = ExitCode.KUBERNETES_DOWNLOAD, ExitCode.REGISTRY_PULL_KUBERNETES
    return cluster.source_at(address, config, facts, *codes)


def _image_has(version: str, *tools: str) -> Callable[[Host], bool]:
    """Whoever set up the machine may have moved the cached copies into place already."""

    def says_so(host: Host, tool: str) -> bool:
        asking = ("--version",) if tool == "kubelet" else ("version", "--client")
        return f"v{version}" in host.run(f"/opt/bin/{tool}", *asking, check=False).stdout.split()

    return lambda host: all(
        host.files.exists(f"/opt/bin/{tool}") and says_so(host, tool) for tool in tools
    )
