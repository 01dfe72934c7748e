"""The step that runs the image's script to install the platform's root certificates.

Only that script knows how to ask the wire server for a sovereign cloud's roots.
"""

import re
from collections.abc import Iterator

from aks_node_agent.config.failure import ExitCode
from aks_node_agent.config.model.node import NodeConfig
from aks_node_agent.config.model.views import proxy_variables
from aks_node_agent.config.text import excerpt
from aks_node_agent.engine.actions import RunOnce
from aks_node_agent.engine.step import PlanItem, Warn
from aks_node_agent.host import records
from aks_node_agent.host.commands import SEARCH_PATH, CommandFailed
from aks_node_agent.host.facts import Facts
from aks_node_agent.host.machine import Host
from aks_node_agent.phases import cluster
from aks_node_agent.phases.os.shared import AKS_DIRECTORY, script, vm_id

_SCRIPT = f"{AKS_DIRECTORY}/init-aks-cloud.sh"
_OUR_LOG_LINE = re.compile(r"\d{4}-\d\d-\d\dT")
_ERROR_LINE = re.compile(r"^ERROR: .*", re.MULTILINE)


def platform_roots(config: NodeConfig, facts: Facts) -> Iterator[PlanItem]:
    depot = config.custom_cloud_config.repo_depot_endpoint
    if not facts.exists(_SCRIPT):
        if depot:
            yield Warn(f"repo_depot_endpoint has no effect: this image lacks {_SCRIPT}")
        return
    location = cluster.location(config, facts)
    no_proxy = dict.fromkeys(proxy_variables(config), "")  # No proxy can reach the wire server.
    environment = {"LOCATION": location, "REPO_DEPOT_ENDPOINT": depot, **no_proxy}

    def run(host: Host) -> None:
        if records.ACCEPTED.exists(host) or not _platform_has_run_it(facts):
            _run(host, environment)

    yield RunOnce(
        "platform-roots",
        f"run {_SCRIPT}, unless the extension's command has already run it",
        run,
        (vm_id(facts), location, depot),
        code=ExitCode.UPDATE_CA_CERTIFICATES,
    )


def _platform_has_run_it(facts: Facts) -> bool:
    """Return True if the platform's command ran the script on this VM, before it called the agent.

    A classic command first notes the date and the host name, and then starts the provisioning log
    with the script's output. Karpenter's notes the same, but does not run the script.
    """
    noted = facts.text(records.COMMAND_OUTPUT.name).partition("\n")[0]
    log = facts.text(records.PROVISION_LOG.name)
    return noted.endswith(f",{facts.hostname}") and bool(log) and not _OUR_LOG_LINE.match(log)


def _run(host: Host, environment: dict[str, str]) -> None:
    (records.WRAPPERS / "cloud-init").write(host, script("cloud-init-wrapper.sh").content)
    path = f"{records.WRAPPERS.path(host)}:{SEARCH_PATH}"
    try:
        host.run(_SCRIPT, timeout=600, environment={**environment, "PATH": path})
    except CommandFailed as failure:
        # The script prints most of its errors on stdout, and its stderr ends with other things.
        result = failure.result
        if errors := _ERROR_LINE.findall(f"{result.stdout}\n{result.stderr}"):
            failure.cause = f"`{_SCRIPT}` exited with {result.status}: {excerpt('; '.join(errors))}"
        raise
