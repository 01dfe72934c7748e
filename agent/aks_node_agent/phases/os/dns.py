"""The node's resolver, its search domains and its realm."""

from collections.abc import Iterator

from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.config.model import CustomSearchDomainConfig, NodeConfig
from aks_node_agent.engine.outline import Item
from aks_node_agent.engine.retry import LOCAL, NETWORK, STARTUP
from aks_node_agent.engine.step import OnFailure
from aks_node_agent.host.commands import ProgramMissing
from aks_node_agent.host.facts import Facts
from aks_node_agent.host.machine import Host
from aks_node_agent.host.packages import packages_of
from aks_node_agent.phases.os.shared import restart_running
from aks_node_agent.steps.action import Action, Check
from aks_node_agent.steps.file import File, Link
from aks_node_agent.steps.unit_file import unit_text

_UPSTREAM_SERVERS = "/run/systemd/resolve/resolv.conf"
_SEARCH_DOMAIN = "/etc/systemd/resolved.conf.d/aks-search-domain.conf"
_CODE = ExitCode.SEARCH_DOMAIN


def resolver(facts: Facts) -> Iterator[Item]:
    """Pods inherit this file, and could not reach a stub on the node's loopback."""
    if facts.distro.bypass_resolver_stub and facts.exists(_UPSTREAM_SERVERS):
        yield Link("/etc/resolv.conf", _UPSTREAM_SERVERS, permanent=True)


def dhcp_domains(config: NodeConfig, facts: Facts) -> Iterator[Item]:
    if not facts.distro.use_dhcp_domains:
        return
    sections = ("DHCPv4", "DHCPv6") if config.ipv6_dual_stack_enabled else ("DHCPv4",)
    settings = unit_text({section: {"UseDomains": "yes"} for section in sections})
    yield (file := File("/etc/systemd/networkd.conf.d/aks-use-domains.conf", settings))
    yield Action(
        "dhcp-domains",
        "restart systemd-networkd and rsyslog",
        lambda host: restart_running(host, "systemd-networkd.service", "rsyslog.service"),
        follows=(file.key,),
        on_failure=OnFailure.WARN,
    )


def search_domain(config: NodeConfig, facts: Facts) -> Iterator[Item]:
    realm = config.custom_search_domain_config
    if wanted := realm.domain_name and realm.realm_user and realm.realm_password:
        yield File(_SEARCH_DOMAIN, unit_text({"Resolve": {"Domains": realm.domain_name}}))
    yield Action(
        "search-domain",
        "restart systemd-resolved",
        lambda host: restart_running(host, "systemd-resolved.service"),
        follows=(f"file:{_SEARCH_DOMAIN}",),
        code=_CODE,
        retry=LOCAL,
    )
    if wanted:
        yield Check("search domain", lambda host: _searches(host, realm), code=_CODE, retry=STARTUP)
    if wanted and not config.pre_provision_only:
        yield from _realm(realm, facts)


def _searches(host: Host, realm: CustomSearchDomainConfig) -> None:
    if not host.files.exists(_UPSTREAM_SERVERS):
        raise Failure("a search domain needs systemd-resolved, which is not running")
    if (
        realm.domain_name.lower().rstrip(".")
        not in host.files.text(_UPSTREAM_SERVERS).lower().split()
    ):
        raise Failure(f"systemd-resolved does not search {realm.domain_name}", transient=True)


def _realm(realm: CustomSearchDomainConfig, facts: Facts) -> Iterator[Item]:
    name = realm.domain_name.upper()
    user, password = f"--user={realm.realm_user}@{name}", realm.realm_password

    def joined(host: Host) -> bool:
        try:
            return name in host.run("realm", "list", "--name-only").stdout.upper().split()
        except ProgramMissing:
            return False

    def join(host: Host) -> None:
        host.run("realm", "join", user, "--", name, stdin=f"{password.reveal()}\n", timeout=300)

    yield Action(
        "realm-packages",
        "install realmd and sssd",
        lambda host: packages_of(host).install(*facts.distro.realm_packages),
        lambda host: host.files.exists("/usr/sbin/realm") and not packages_of(host).interrupted,
        code=_CODE,
        retry=NETWORK,
    )
    # Few tries, since a directory locks an account that keeps sending a wrong password.
    yield Action("realm", f"join the realm {name}", join, joined, code=_CODE, retry=LOCAL)
