"""Chooses containerd's configuration file: the image's, a CSE command's, or ours."""

from collections.abc import Iterator

from aks_node_agent.config.model import NodeConfig
from aks_node_agent.engine.outline import Item, Warn
from aks_node_agent.host.facts import SIGNATURE, Facts
from aks_node_agent.phases import gpu
from aks_node_agent.phases.containerd import cgroups, layout
from aks_node_agent.steps.file import File

PATH = "/etc/containerd/config.toml"


def steps(config: NodeConfig, facts: Facts) -> Iterator[Item]:
    if _is_someone_elses(facts):
        yield Warn(f"{PATH} is left as it is, because something else set up NVIDIA's runtime in it")
        return
    if _carried(config, facts) and not _fitting(config, facts):
        yield Warn("the payload's containerd file is for 2.x, so one for 1.x was made instead")
    # Permanent, so that stepping back for a GPU operator does not remove what it wrote.
    yield File(PATH, f"# {SIGNATURE}\n{_text(config, facts)}", permanent=True)


def uses_systemd_cgroups(config: NodeConfig, facts: Facts) -> bool:
    """Whether pods get their cgroups from systemd under the file that will be in force."""
    whole = facts.text(PATH) if _is_someone_elses(facts) else _fitting(config, facts)
    if not whole:
        return cgroups.managed_by_systemd(config, facts)
    return "\nSystemdCgroup=true" in whole.replace(" ", "").replace("\t", "")


def _text(config: NodeConfig, facts: Facts) -> str:
    import tomli_w

    return _fitting(config, facts) or tomli_w.dumps(layout.document(config, facts))


def _is_someone_elses(facts: Facts) -> bool:
    text = facts.text(PATH)
    return layout.NVIDIA_RUNTIME in text and SIGNATURE not in text


def _carried(config: NodeConfig, facts: Facts) -> str:
    carried = config.carried
    if gpu.wants_nvidia(config, facts):
        return carried.containerd_config.text()
    usual = carried.containerd_config.text()
    return carried.containerd_config_no_gpu.text() if layout.NVIDIA_RUNTIME in usual else usual


def _fitting(config: NodeConfig, facts: Facts) -> str:
    """2.x reads both layouts, but 1.x would skip the newer tables without a word."""
    text = _carried(config, facts)
    return "" if layout.RUNTIME in text and facts.containerd_major < 2 else text
