"""Transparent huge pages."""

from collections.abc import Iterator

from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.config.model import NodeConfig
from aks_node_agent.engine.outline import Item
from aks_node_agent.host.machine import Host
from aks_node_agent.phases.os.shared import conf_file
from aks_node_agent.steps.action import Action

_DIRECTORY = "/sys/kernel/mm/transparent_hugepage"


def huge_pages(config: NodeConfig) -> Iterator[Item]:
    linux = config.custom_linux_os_config
    stated = {"enabled": linux.transparent_hugepage_support, "defrag": linux.transparent_defrag}
    if not (modes := {f"{_DIRECTORY}/{name}": mode for name, mode in stated.items() if mode}):
        return
    # systemd-tmpfiles runs before any service, on every distribution.
    lines = (f"w {path} - - - - {mode}" for path, mode in modes.items())
    yield conf_file("/etc/tmpfiles.d/aks-transparent-hugepage.conf", lines)
    for path, mode in modes.items():
        yield _selected(path, mode)


def _selected(path: str, mode: str) -> Action:
    def select(host: Host) -> None:
        if not host.files.exists(path):
            raise Failure("this kernel has no transparent huge pages")
        host.files.write_in_place(path, mode)

    def done(host: Host) -> bool:
        # The kernel lists every mode, with the one in use in brackets.
        return host.files.text(path).rpartition("[")[2].partition("]")[0] == mode

    return Action(path, f"set {path} to {mode}", select, done, code=ExitCode.SYSCTL)
