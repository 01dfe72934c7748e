"""The image's marker, the host name, the administrator's account and the feature switches."""

import re
from collections.abc import Iterator

from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.config.model import NodeConfig
from aks_node_agent.engine.outline import Item, Warn
from aks_node_agent.engine.retry import Retry
from aks_node_agent.engine.step import OnFailure
from aks_node_agent.host.facts import Facts
from aks_node_agent.host.machine import Host
from aks_node_agent.phases.os.shared import AKS_DIRECTORY
from aks_node_agent.steps.action import Action, Check
from aks_node_agent.steps.file import File

VHD_MARKER = "/opt/azure/vhd-install.complete"
_SWITCH = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_CLOUD_INIT_NAMING = Retry(seconds=120, longest_pause=0.5)


def image_marker(config: NodeConfig) -> Iterator[Item]:
    def probe(host: Host) -> None:
        if not host.files.exists(VHD_MARKER):
            raise Failure(
                f"this is not an AKS image: {VHD_MARKER} is missing",
                hint="On any other image, set is_vhd to false.",
            )

    if config.is_vhd is not False:
        yield Check("image marker", probe, code=ExitCode.VHD_MARKER_MISSING)


def host_name() -> Iterator[Item]:
    """The node registers under its host name, which cloud-init may still be about to set."""

    def probe(host: Host) -> None:
        lines = (line.strip() for line in host.files.text("/etc/hostname").splitlines())
        wanted = next((line for line in lines if line and line[0] != "#"), "")
        found = host.files.text("/proc/sys/kernel/hostname").strip()
        if wanted and found != wanted:
            raise Failure(
                f"the host name is {found}, but /etc/hostname says {wanted}",
                hint="See `cloud-init status --long`.",
                transient=True,
            )

    yield Check("host name", probe, code=ExitCode.TIMEOUT, retry=_CLOUD_INIT_NAMING)


def admin_user(config: NodeConfig, facts: Facts) -> Iterator[Item]:
    """A hardened image ages passwords, and an expired one also locks out SSH keys and cron."""
    admin = config.linux_admin_username or "azureuser"
    accounts = {line.partition(":")[0] for line in facts.text("/etc/passwd").splitlines()}
    if config.linux_admin_username and accounts and admin not in accounts:
        yield Warn(f"linux_admin_username: there is no account {admin} on this machine")
    for user in dict.fromkeys((admin, "root")):
        yield _never_expires(user)


def _never_expires(user: str) -> Action:
    def done(host: Host) -> bool:
        for name, *ageing in (
            line.split(":") for line in host.files.text("/etc/shadow").split("\n")
        ):
            if name == user and len(ageing) >= 7:
                _, _, least, most, _, inactive, expires = ageing[:7]
                return least in ("", "0") and most in ("", "99999") and not (inactive or expires)
        return True

    limits = ("--expiredate=-1", "--inactive=-1", "--mindays=0", "--maxdays=99999")
    return Action(
        f"account {user}",
        f"keep the account {user} from expiring",
        lambda host: host.run("chage", *limits, "--", user),
        done,
        on_failure=OnFailure.WARN,
    )


def feature_switches(config: NodeConfig) -> Iterator[Item]:
    """The image parses this file and never sources it. Custom data writes the same bytes."""
    switches = sorted(config.enabled_features.items())
    if lines := [f"{name}={value}\n" for name, value in switches if _SWITCH.fullmatch(name)]:
        yield File(f"{AKS_DIRECTORY}/enabled_features.sh", "".join(lines), 0o600)
