"""Keeps a private API server's address in /etc/hosts, for networks whose DNS does not know it."""

from collections.abc import Iterator

from aks_node_agent.config.failure import ExitCode
from aks_node_agent.config.model import NodeConfig
from aks_node_agent.engine.outline import Item, Warn
from aks_node_agent.host.facts import Facts
from aks_node_agent.host.imds import AZURE_URL
from aks_node_agent.phases.os.shared import image_holds, script
from aks_node_agent.steps.unit import Unit, files_of
from aks_node_agent.steps.unit_file import assignment, command_line, drop_in, unit_file

_UNIT = "reconcile-private-hosts.service"


def hosts_agent(config: NodeConfig, facts: Facts) -> Iterator[Item]:
    if not config.enable_hosts_config_agent:
        return
    name = config.api_server_config.api_server_name
    if ".privatelink." not in name:
        yield Warn(
            "enable_hosts_config_agent has no effect: the API server has no privatelink name"
        )
        return
    keeper = script("aks-private-hosts.sh")
    if not facts.image_has_unit(_UNIT):
        if not facts.instance:
            yield Warn("enable_hosts_config_agent has no effect: there is no IMDS to ask")
            return
        yield image_holds("the hosts agent", ("/usr/bin/curl",), ExitCode.UNIT_START)
        yield keeper
        yield unit_file(
            _UNIT,
            {
                "Unit": {"Description": "Keep the private API server's address in /etc/hosts"},
                "Service": {
                    "ExecStart": command_line(keeper.path, facts.settings.imds_url or AZURE_URL),
                    "Restart": "always",
                    "RestartSec": "15",
                },
                "Install": {"WantedBy": "multi-user.target"},
            },
        )
    environment = {"Environment": assignment("KUBE_API_SERVER_NAME", name)}
    yield drop_in(_UNIT, "10-fqdn.conf", {"Service": environment})
    yield Unit(_UNIT, follows=(*files_of(_UNIT), keeper.key))
