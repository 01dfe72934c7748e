"""The image's telemetry, and its timers for patching."""

from collections.abc import Iterator

from aks_node_agent.config.failure import ExitCode
from aks_node_agent.config.model import NodeConfig
from aks_node_agent.engine.outline import Item, Warn
from aks_node_agent.engine.step import OnFailure
from aks_node_agent.host.facts import Facts
from aks_node_agent.host.machine import Host
from aks_node_agent.host.systemd import Systemd
from aks_node_agent.phases.os.shared import conf_file
from aks_node_agent.steps.action import Action
from aks_node_agent.steps.unit import Stopped, Unit

_PATCHING = "snapshot-update.timer"
_EXPORTER_IS_THE_IMAGES = "/etc/node-exporter.d/skip_vhd_node_exporter"
"""Without this marker, a VM extension manages node-exporter."""


def telemetry(facts: Facts) -> Iterator[Item]:
    units = ["aks-log-collector.timer"]
    if facts.exists(_EXPORTER_IS_THE_IMAGES):
        units += ["node-exporter.service", "node-exporter-restart.path"]
    for unit in filter(facts.image_has_unit, units):
        yield Unit(unit, wait=False, on_failure=OnFailure.WARN)


def upgrades(config: NodeConfig, facts: Facts) -> Iterator[Item]:
    if facts.image_has_unit(_PATCHING):
        yield Unit(_PATCHING, wait=False, code=ExitCode.SNAPSHOT_UPDATE_START)
    if not config.enable_unattended_upgrade:
        return
    distro = facts.distro
    if distro.apt:
        tasks = ("Update-Package-Lists", "Unattended-Upgrade")
        settings = (f'APT::Periodic::{task} "1";' for task in tasks)
        yield conf_file("/etc/apt/apt.conf.d/99periodic", settings)
    elif config.is_kata:
        yield Warn("enable_unattended_upgrade has no effect on a Kata node, which updates by image")
        return
    for timer in distro.rival_upgrade_timers:
        yield Stopped(timer)
    for timer in distro.upgrade_timers:
        yield _unmasked(timer.replace(".timer", ".service"))
        yield Unit(timer)


def _unmasked(unit: str) -> Action:
    def unmask(host: Host) -> None:
        Systemd(host).set_enablement("unmask", unit)
        Systemd(host).reload_units()

    return Action(
        f"unmask {unit}",
        f"unmask {unit}",
        unmask,
        lambda host: Systemd(host).enablement(unit) != "masked",
        code=ExitCode.UNIT_START,
    )
