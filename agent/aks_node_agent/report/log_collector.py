"""The image's log collector. The platform may delete the VM as soon as it hears of a failure."""

from aks_node_agent.config.failure import Failure
from aks_node_agent.host.machine import Host
from aks_node_agent.report.reporter import PROVISION_LOG

COLLECTOR = "/opt/azure/containers/aks-log-collector.sh"
OUTPUT = "/var/log/azure/aks/cse-aks-log-collector.log"
# The collector takes what is in the directories under /var/log/azure, not what lies beside them.
LOG_LINK = "/var/log/azure/aks/cluster-provision.log"


def collect_logs(host: Host, seconds: float) -> None:
    """Nothing that goes wrong here holds the verdict back for longer than `seconds`."""
    if not (host.files.mode(COLLECTOR) or 0) & 0o100:
        return
    try:
        host.files.symlink(LOG_LINK, PROVISION_LOG)
        result = host.run(COLLECTOR, timeout=seconds, check=False)
        host.files.write(OUTPUT, result.stdout + result.stderr, 0o640)
        problem = "" if result.ok else f"it exited with {result.status}; see {OUTPUT}"
    except (Failure, OSError) as error:
        problem = str(error)
    if problem:
        host.warn(f"the log collector failed: {problem}")
