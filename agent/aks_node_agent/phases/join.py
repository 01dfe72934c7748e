"""Phase 8: start kubelet and wait for the node to register, then start what has to come after it.

This phase is last, so that a failed node takes no pods. It first checks the outbound route, the API
server and the credential, so that a failure names its cause and not only kubelet's symptom.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.config.model.node import NodeConfig
from aks_node_agent.config.text import excerpt
from aks_node_agent.engine.actions import EarlyProbe, Probe
from aks_node_agent.engine.files import File
from aks_node_agent.engine.ledger import LOSS_WHEN_STOPPED
from aks_node_agent.engine.retry import FIRST_START, Retry
from aks_node_agent.engine.step import OnFailure, PlanItem, Skip, Warn
from aks_node_agent.engine.units import (
    END_OF_RUN,
    SHOW_ENABLEMENT,
    Stopped,
    Unit,
    command_line,
    files_of,
    unit_file,
)
from aks_node_agent.gpu.mig_phase import confirmation_steps
from aks_node_agent.gpu.services_phase import dra_driver_steps
from aks_node_agent.host import http
from aks_node_agent.host.facts import Facts
from aks_node_agent.host.kubernetes import KUBECONFIG, ApiServer, CredentialRefused, Node
from aks_node_agent.host.machine import Host
from aks_node_agent.host.systemd import KUBELET_UNIT, Systemd
from aks_node_agent.phases import image_caches, os
from aks_node_agent.phases.cluster import AZURE_DNS, isolated_registry, uses_kubenet_bridge
from aks_node_agent.phases.containerd.cni import BRIDGE
from aks_node_agent.phases.kubelet import (
    bootstrap_latency,
    cluster_change,
    labels,
    resource_managers,
)
from aks_node_agent.phases.kubelet.credentials import (
    SECURE_BOOTSTRAP_CODE,
    SECURE_BOOTSTRAP_UNIT,
    bootstrap_token,
    bootstraps_securely,
    cluster_entry,
    on_secure_bootstrap_failure,
    secure_bootstrap_timeout,
)
from aks_node_agent.phases.kubelet.options import options_for
from aks_node_agent.phases.kubelet.service import COMMAND_FILE, RESTARTS_AFTER
from aks_node_agent.phases.os.shared import script

_OUTBOUND_RETRY = Retry(seconds=90, first_pause=0.5)
_NEW_CLUSTER_RETRY = Retry(seconds=300, first_pause=0.5)
"""A long wait: a new cluster's first nodes can be ready before its name, API server and token."""
_NEW_PRIVATE_CLUSTER_RETRY = Retry(seconds=600, first_pause=0.5)
_NEW_TOKEN_RETRY = Retry(seconds=30, first_pause=0.5)

_KUBELET_CODE = ExitCode.KUBELET_START
_REGISTRATION_TIMEOUT = 60
_POLL_SECONDS = 0.5
_SOCKET_POLL_SECONDS = 0.05
_SOCKET_POLLS = 40
_CRASHES_IN_A_LOOP = 2
_KUBELET_HINT = f"See `journalctl -u {KUBELET_UNIT}`."
# kubelet registers before it has checked the kernel and its cgroups, and may still exit. This
# socket is removed before each start, and made once those checks have passed.
_STARTED_SOCKET = "/var/lib/kubelet/device-plugins/kubelet.sock"
_FATAL = re.compile(r'"command failed"|"Failed to start |^Error: |^panic: |^F\d{4} ')
# kubelet's words for flags and settings that it will refuse at every start.
_BAD_SETTINGS = re.compile(
    r"failed to (parse kubelet flag|validate kubelet|load kubelet config|set feature gates)"
)
_ERROR = re.compile(r"^E\d{4} ")
_LOG_HEADER = re.compile(r"^[EF]\d{4} [^\]]*\] ")

_BRIDGE_UNIT = "ensure-no-dup.service"
_BRIDGE_SCRIPT = script("drop-bridge-duplicates.sh")


def steps(config: NodeConfig, facts: Facts) -> Iterator[PlanItem]:
    if config.pre_provision_only:
        yield Skip("an image is being prepared")
        yield from stop_foreign_kubelet(facts)
        return
    yield from preflight(config, facts)
    options = options_for(config, facts)
    yield from cluster_change.move(config)
    yield resource_managers.switch_policies(options)
    yield from bootstrap_latency.measure(facts)
    yield from _registration_steps(config)
    yield from labels.update_node(options, facts)
    yield from _bridge_steps(config)
    yield from dra_driver_steps(config, facts)
    yield from os.after_kubelet(config, facts)
    yield SHOW_ENABLEMENT
    yield from image_caches.steps(config, facts)
    yield from confirmation_steps(config, facts)


def preflight(config: NodeConfig, facts: Facts) -> Iterator[PlanItem]:
    yield from _outbound(config)
    private = ".privatelink." in config.api_server_config.host
    new_cluster = _NEW_PRIVATE_CLUSTER_RETRY if private else _NEW_CLUSTER_RETRY
    yield Probe(
        "api-server",
        lambda host: reach_api_server(ApiServer(host, cluster_entry(config))),
        retry=new_cluster,
        code=ExitCode.API_SERVER_CONNECTION,
    )
    secure = bootstraps_securely(config)
    if bootstrap_token(config) or not secure:
        yield Probe(
            "credential",
            lambda host: _try_credential(host, config),
            retry=Retry(tries=1) if secure else _NEW_TOKEN_RETRY,
            first_retry=new_cluster,
            code=ExitCode.KUBELET_START,
            on_failure=OnFailure.WARN if secure else OnFailure.FAIL,
        )


def outbound_url(config: NodeConfig) -> str:
    found = re.search(r"https?://[^\s'\";|&()]+", _without_proxy(config.outbound_command))
    return found[0] if found else ""


def _outbound(config: NodeConfig) -> Iterator[PlanItem]:
    if url := outbound_url(config):
        yield EarlyProbe(
            "outbound",
            lambda host: _reach_outbound(host, url),
            retry=_OUTBOUND_RETRY,
            code=ExitCode.OUTBOUND_CONNECTION,
        )
    elif config.outbound_command:
        yield Warn("outbound_command holds no URL, so outbound connectivity was not checked")
    elif isolated_registry(config) or config.carried.block_outbound_network:
        # The node problem detector leaves out its own outbound check where this exists.
        yield File("/opt/azure/outbound-check-skipped", "")


def _without_proxy(command: str) -> str:
    return re.sub(r"(?i)(\s-x\s*|--proxy[ =]|_proxy=)\S+", " ", command)


def _reach_outbound(host: Host, url: str) -> None:
    """Raise unless the URL answers. Only the route matters, so any status or certificate passes."""
    try:
        with http.request(host, "GET", url, verify=False):
            pass
    except Failure as failure:
        raise Failure(
            f"there is no outbound connectivity: {failure.cause}",
            hint="Check the subnet's routes, firewall, DNS and proxy.",
            transient=True,
        ) from failure


def reach_api_server(server: ApiServer) -> None:
    try:
        server.status("/version")
    except http.NameNotResolved as failure:
        settings = server.host.files.text("/etc/resolv.conf")
        resolvers = re.findall(r"^nameserver\s+(\S+)", settings, re.M)
        azure = resolvers[:1] == [AZURE_DNS]
        raise Failure(
            f"the API server's name {failure.cause}",
            ExitCode.API_SERVER_AZURE_DNS if azure else ExitCode.API_SERVER_DNS,
            hint=f"Check the name, and the DNS server {', '.join(resolvers) or '(none is set)'}.",
            transient=True,
        ) from failure
    except http.UntrustedCertificate as failure:
        raise http.UntrustedCertificate(
            f"the API server does not match the cluster's CA: {failure.cause}",
            hint="Check kubernetes_ca_cert and api_server_name, and that no proxy opens this TLS.",
            transient=failure.transient,
        ) from failure
    except Failure as failure:
        raise Failure(
            f"the API server cannot be reached: {failure.cause}",
            hint="Check the routes, the firewall, the proxy and the cluster's authorised ranges.",
            transient=failure.transient,
        ) from failure


def _try_credential(host: Host, config: NodeConfig) -> None:
    # A token expires, and kubelet has no more use for it once it has a certificate.
    if cluster_change.has_accepted_certificate(host, config):
        return
    token = bootstrap_token(config)
    server = ApiServer(host, {**cluster_entry(config), "token": token})
    if not token or server.status("/version") == 401:
        what = "the bootstrap token" if token else "kubelet's client certificate"
        raise Failure(
            f"the API server {server.name} refuses {what}",
            hint="It may have expired, or belong to another cluster.",
            transient=True,
        )


def _registration_steps(config: NodeConfig) -> Iterator[PlanItem]:
    # Queued, since the start waits for the secure bootstrap client.
    yield Unit(KUBELET_UNIT, wait=False, triggered_by=RESTARTS_AFTER, code=_KUBELET_CODE)
    if bootstraps_securely(config):
        yield Probe(
            "secure-bootstrap",
            lambda host: _wait_for_secure_bootstrap(host, secure_bootstrap_timeout(config)),
            code=SECURE_BOOTSTRAP_CODE,
            on_failure=on_secure_bootstrap_failure(config),
        )
    watch = _RegistrationWait()
    yield Probe(
        "kubelet",
        watch.until_registered,
        first_retry=replace(FIRST_START, only=_CrashLoop),
        code=_KUBELET_CODE,
    )
    yield Probe(
        "registration", watch.fail_if_slow, code=_KUBELET_CODE, on_failure=OnFailure.DEGRADE
    )


def stop_foreign_kubelet(facts: Facts) -> Iterator[PlanItem]:
    """Stop a kubelet that something else started. Ours is stopped when its step is undone."""
    if facts.exists(KUBECONFIG) and not facts.exists(COMMAND_FILE):
        yield _StoppedForeign(KUBELET_UNIT, LOSS_WHEN_STOPPED[KUBELET_UNIT])


class _StoppedForeign(Stopped):
    @property
    def key(self) -> str:
        return f"action:stop {self.name}"  # With the unit's key, the ledger would keep its claim.


def _wait_for_secure_bootstrap(host: Host, timeout: float) -> None:
    systemd, unit = Systemd(host), SECURE_BOOTSTRAP_UNIT
    # Longer than systemd's limit, and short enough to see what has become of kubelet.
    window = host.within(min(timeout + 10, host.time_left - 5))
    host.progress("wait for the secure TLS bootstrap client")
    while True:
        shown = systemd.properties(unit, "ActiveState,Job")
        if not (shown["ActiveState"] == "activating" or shown.get("Job")):
            break
        if window.time_left <= _POLL_SECONDS:
            raise Failure(f"{unit} has not finished: {systemd.last_log_line(unit)}", transient=True)
        host.sleep(_POLL_SECONDS)
    if shown["ActiveState"] == "failed":
        raise Failure(
            f"secure TLS bootstrap failed: {systemd.last_log_line(unit) or 'it said nothing'}",
            hint=f"See `journalctl -u {unit}`.",
            transient=True,
        )


class _CrashLoop(Failure):
    """kubelet keeps exiting for a reason that may pass, and systemd keeps starting it."""


class _RegistrationWait:
    """The wait for registration. A kubelet failure fails the run; a slow one only degrades it."""

    def __init__(self) -> None:
        self.waiting_for = ""
        self._has_crashed = False

    def until_registered(self, host: Host) -> None:
        systemd = Systemd(host)
        window = host.within(min(_REGISTRATION_TIMEOUT, host.time_left - 2 * _POLL_SECONDS))
        first_count: int | None = None
        while True:
            shown = systemd.properties(KUBELET_UNIT, "ActiveState,NRestarts,Job")
            # The count goes back to 0 when a queued restart begins.
            count = int(shown["NRestarts"])
            first_count = count if first_count is None else min(first_count, count)
            crashes, state = count - first_count, shown["ActiveState"]
            settled = not shown.get("Job")
            if settled and state in ("failed", "inactive"):
                raise kubelet_crash_failure(host)
            if crashes >= _CRASHES_IN_A_LOOP:
                self._has_crashed = True
                raise _crash_loop_failure(host)
            running = settled and state == "active"
            if not (blocker := _registration_blocker(host, running)):
                self.waiting_for = ""
                return
            if window.time_left <= 0:
                break
            # Between crashes, the status keeps their cause.
            if blocker.cause != self.waiting_for and not self._has_crashed:
                host.progress(blocker.cause)
            self.waiting_for = blocker.cause
            _wait_before_next_poll(window)
        crashed = crashes or self._has_crashed
        if state == "inactive" and not crashed:
            cause = "kubelet has not started: it is waiting for other units"
            raise Failure(cause, hint="See `systemctl list-jobs`.", transient=True)
        if not running or (crashed and not host.files.exists(_STARTED_SOCKET)):
            raise kubelet_crash_failure(host)
        if isinstance(blocker, CredentialRefused):
            raise blocker
        self.waiting_for = blocker.cause

    def fail_if_slow(self, host: Host) -> None:
        if self.waiting_for:
            said = _last_line(Systemd(host).log(KUBELET_UNIT, 200), _ERROR)
            cause = f"the node has not registered yet: {self.waiting_for}"
            raise Failure(cause + (f"; kubelet says {said}" if said else ""), hint=_KUBELET_HINT)


def _wait_before_next_poll(host: Host) -> None:
    """Sleep until the next poll, or until kubelet's socket appears.

    Polling systemd takes CPU time from a starting kubelet; checking for the socket does not.
    """
    if host.files.exists(_STARTED_SOCKET):
        host.sleep(_POLL_SECONDS)
    for _ in range(_SOCKET_POLLS):
        if host.files.exists(_STARTED_SOCKET) or host.time_left <= 0:
            return
        host.sleep(_SOCKET_POLL_SECONDS)


def require_registered(host: Host) -> None:
    """Raise unless the Node has registered in this boot. Try once, using only kubelet's files."""
    if not (node := Node.of(host)):
        raise Failure("kubelet is waiting for its certificate", transient=True)
    if not node.registered():
        raise Failure(f"kubelet is registering {node.name}", transient=True)


def _registration_blocker(host: Host, running: bool) -> Failure | None:
    """Return why the node does not count as registered yet, or None if it does."""
    if not (running and host.files.exists(_STARTED_SOCKET)):
        return Failure("kubelet is starting")
    try:
        require_registered(host)
    except Failure as failure:
        return failure
    return None


def kubelet_crash_failure(host: Host) -> Failure:
    log = Systemd(host).log(
        KUBELET_UNIT, 1000
    )  # Its usage text or a stack dump may follow the error.
    said = _last_line(log, _FATAL) or _last_line(log, _ERROR) or excerpt("".join(log[-1:]))
    cause = f"kubelet does not stay up: {said or 'it said nothing'}"
    return Failure(cause, hint=_KUBELET_HINT, transient=True)


def _crash_loop_failure(host: Host) -> Failure:
    failure = kubelet_crash_failure(host)
    if _BAD_SETTINGS.search(failure.cause):
        return failure
    return _CrashLoop(failure.cause, hint=failure.hint, transient=True)


def _last_line(log: list[str], pattern: re.Pattern[str]) -> str:
    line = next(filter(pattern.search, reversed(log)), "")
    return excerpt(_LOG_HEADER.sub("", line))


def _bridge_steps(config: NodeConfig) -> Iterator[PlanItem]:
    """Yield the script and unit that drop the duplicate packets of kubenet's promiscuous bridge."""
    if not uses_kubenet_bridge(config):
        return
    yield _BRIDGE_SCRIPT
    sections = {
        "Unit": {"Description": "Drop duplicate packets on kubenet's bridge"},
        "Service": {
            # No oneshot: the bridge comes with the first pod, and nothing should wait for that.
            "ExecStart": command_line(_BRIDGE_SCRIPT.path, BRIDGE),
            "RemainAfterExit": "yes",
            "Restart": "on-failure",
            "RestartSec": "10",
        },
        "Install": {"WantedBy": "multi-user.target"},
    }
    # An AKS image has a unit of this name, which cannot be enabled.
    yield replace(unit_file(_BRIDGE_UNIT, sections), keep_original=True)
    triggered_by = (*files_of(_BRIDGE_UNIT), _BRIDGE_SCRIPT.key)
    yield Unit(_BRIDGE_UNIT, triggered_by=triggered_by, needed_by=END_OF_RUN)
