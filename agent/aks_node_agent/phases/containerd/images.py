"""What needs a running containerd: image streaming, China's names, an isolated pause image."""

import shutil
from collections.abc import Iterator

from aks_node_agent.config.failure import ExitCode
from aks_node_agent.config.model import NodeConfig
from aks_node_agent.engine.outline import Item
from aks_node_agent.engine.retry import LOCAL, NETWORK
from aks_node_agent.host import registry
from aks_node_agent.host.commands import ProgramMissing
from aks_node_agent.host.facts import Facts
from aks_node_agent.host.machine import Host
from aks_node_agent.phases import cluster
from aks_node_agent.phases.containerd import layout, mirrors
from aks_node_agent.steps.action import Action
from aks_node_agent.steps.sources import CACHE
from aks_node_agent.steps.unit import Unit

_CTR_IMAGES = ("ctr", "--namespace=k8s.io", "images")
_STREAMING_UNITS = ("acr-mirror", "overlaybd-tcmu", "overlaybd-snapshotter")
_MIRROR_SETUP = "/opt/acr/tools/mirror/setup.sh"
_OLD_MIRROR_SETUP = "/opt/acr/bin/acr-config"


def steps(config: NodeConfig, facts: Facts) -> Iterator[Item]:
    if config.enable_artifact_streaming:
        yield from _streaming()
    if cluster.cloud_name(config, facts) == cluster.CHINA:
        yield Action(
            "china-images",
            "give the cached images their names in China",
            _tag_for_china,
            lambda host: not _missing_china_tags(host),
            code=ExitCode.CTR_OPERATION,
            retry=LOCAL,
        )
    if cluster.isolated_registry(config):
        yield _isolated_pause_image(config, facts)


def _streaming() -> Iterator[Item]:
    def set_up_mirror(host: Host) -> None:
        if host.files.exists(_MIRROR_SETUP):
            host.run(_MIRROR_SETUP, "aks")
        else:
            host.run(_OLD_MIRROR_SETUP, "--enable-containerd", "azurecr.io")

    units = [Unit(f"{name}.service", code=ExitCode.ARTIFACT_STREAMING) for name in _STREAMING_UNITS]
    yield from units
    yield Action(
        "acr-mirror",
        "send pulls from ACR through its streaming mirror",
        set_up_mirror,
        follows=tuple(unit.key for unit in units),
        code=ExitCode.ARTIFACT_STREAMING,
        retry=LOCAL,
    )


def _images(host: Host) -> list[str]:
    """Empty in a preview of a machine whose containerd does not run yet."""
    try:
        return host.run(*_CTR_IMAGES, "list", "--quiet", check=False).stdout.split()
    except ProgramMissing:
        return []


def _missing_china_tags(host: Host) -> dict[str, list[str]]:
    images, missing = _images(host), {}
    for image in images:
        server, _, path = image.partition("/")
        names = [f"{name}/{path}" for name in (mirrors.CHINA_REGISTRY, mirrors.OLD_CHINA_REGISTRY)]
        if server == cluster.MICROSOFT_REGISTRY and not set(names) <= set(images):
            missing[image] = names
    return missing


def _tag_for_china(host: Host) -> None:
    for image, names in _missing_china_tags(host).items():
        host.run(*_CTR_IMAGES, "tag", "--force", image, *names)


def _isolated_pause_image(config: NodeConfig, facts: Facts) -> Action:
    """containerd pulls this one image without kubelet's credential provider, so it cannot."""
    image = layout.pause_image(config)
    mirrored = image.replace(cluster.microsoft_registry(config), cluster.isolated_registry(config))
    identity = cluster.registry_identity(config, facts)
    archive, local_name = f"{CACHE}/pause.tar", "localhost/pause"

    def pull(host: Host) -> None:
        directory = archive.removesuffix(".tar")
        real = host.files.path(directory)
        host.files.remove_tree(directory)
        host.files.make_directory(directory)
        target = (f"{directory}:local", "--to-oci-layout")
        registry.oras(host, "cp", mirrored, *target, identity=identity)
        shutil.make_archive(str(real), "tar", real)
        host.run(*_CTR_IMAGES, "import", f"--base-name={local_name}", archive)
        host.run(*_CTR_IMAGES, "tag", "--force", f"{local_name}:local", image)
        host.run(*_CTR_IMAGES, "label", image, "io.cri-containerd.pinned=pinned")

    return Action(
        "pause-image",
        f"pull {mirrored}",
        pull,
        lambda host: image in _images(host),
        code=ExitCode.PAUSE_IMAGE_PULL,
        retry=NETWORK,
    )
