"""The SSH server, and what greets those who log in."""

from collections.abc import Iterator

from aks_node_agent.config.failure import ExitCode
from aks_node_agent.config.model import NodeConfig
from aks_node_agent.engine.outline import Item
from aks_node_agent.host.facts import Facts
from aks_node_agent.host.machine import Host
from aks_node_agent.host.systemd import Systemd
from aks_node_agent.phases.os.shared import conf_file
from aks_node_agent.steps.action import Action
from aks_node_agent.steps.file import File
from aks_node_agent.steps.lines import Lines
from aks_node_agent.steps.unit import Stopped

_SSHD_CONFIG = "/etc/ssh/sshd_config"
_KEEP_OFF = "/etc/ssh/sshd_not_to_be_run"
_DNF_AUTOMATIC = "/etc/dnf/automatic.conf"


def ssh(config: NodeConfig, facts: Facts) -> Iterator[Item]:
    service = facts.distro.ssh_unit
    if config.enable_ssh is False:
        # Debian's units heed this file, so that an upgrade of the package starts nothing.
        yield conf_file(_KEEP_OFF, ())
        for unit in (service.replace(".service", ".socket"), service):
            yield Stopped(unit, code=ExitCode.DISABLE_SSH)
    else:
        yield Action(
            "ssh-back-on",
            f"enable and start {service}",
            lambda host: _turn_on(host, service),
            follows=(f"file:{_KEEP_OFF}",),
            code=ExitCode.UNIT_START,
        )
    if config.disable_pubkey_auth and facts.exists(_SSHD_CONFIG):
        # The first value wins, except in Match blocks, which is how Entra login keeps its keys.
        yield Lines(_SSHD_CONFIG, ("PubkeyAuthentication no",), True, code=ExitCode.SSH_PUBKEY_AUTH)
    if config.enable_ssh is False:
        return
    yield Action(
        "ssh-reload",
        f"reload {service}",
        lambda host: _reload(host, service),
        follows=(f"file:{_SSHD_CONFIG}",),
        code=ExitCode.SSH_PUBKEY_AUTH,
    )


def _turn_on(host: Host, service: str) -> None:
    systemd = Systemd(host)
    if systemd.state(service).exists:
        systemd.set_enablement("enable", service)
        systemd.job("start", service)


def _reload(host: Host, service: str) -> None:
    systemd = Systemd(host)
    if systemd.state(service).running:
        host.run("sshd", "-t")  # sshd exits when it reloads a file that it cannot parse.
        systemd.job("reload", service)


def message_of_the_day(config: NodeConfig, facts: Facts) -> Iterator[Item]:
    if not config.message_of_the_day:
        return
    yield File("/etc/motd", config.message_of_the_day.decoded(), keep_original=True)
    if facts.distro.scripted_motd:
        yield File("/etc/update-motd.d/99-aks-custom-motd", "#!/bin/sh\ncat /etc/motd\n", 0o755)
    elif facts.exists(_DNF_AUTOMATIC):
        # Or its next report would replace the message. In this file the last value wins.
        yield Lines(_DNF_AUTOMATIC, ("[emitters]", "emit_via = stdio"))
