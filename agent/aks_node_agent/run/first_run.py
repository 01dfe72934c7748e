"""A run that the platform asks for. However many ask, there is one, and each gets its verdict."""

import contextlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.engine.events import StateReached
from aks_node_agent.host.machine import Host
from aks_node_agent.host.systemd import AGENT_UNIT, Systemd
from aks_node_agent.payload.document import Document
from aks_node_agent.payload.findings import BadPayload
from aks_node_agent.payload.reader import read_unvalidated
from aks_node_agent.report import verdict
from aks_node_agent.report.reporter import Reporter, Watcher
from aks_node_agent.run import accepted, switch
from aks_node_agent.run.conclusion import explained
from aks_node_agent.run.identity import (
    has_own_verdict,
    is_ours,
    leave_captured_image_behind,
    provisioned_by_others,
)
from aks_node_agent.run.provisioning import exclusively, keep_for_retry, provision, refuse
from aks_node_agent.run.request import Request, discover

_POLL_SECONDS = 0.1
_CLOUD_INIT_STATUS = "/run/cloud-init/status.json"
_CLOUD_INIT_PATIENCE = 60


class LeftToUpstream(Exception):
    """The switch is at `upstream`. Nothing of the agent's will run on this node."""


@dataclass(frozen=True)
class Call:
    source: str = "the node"
    read: Callable[[], Document] | None = None
    """None means whatever payload the node holds."""
    starts_upstream: bool = False
    """The caller is a shim, which answers LeftToUpstream by starting AgentBaker."""
    obstacle: Failure | None = None
    """Why the agent cannot run at all, should it be the one to provision."""

    def payload(self, host: Host) -> Document | None:
        if self.obstacle:
            raise self.obstacle
        return self.read() if self.read else discover(host)


def first_run(host: Host, call: Call, watcher: Watcher) -> int:
    """Returns the verdict's exit code, whoever has given it."""
    with _turn(host, watcher) as reporter:
        if reporter and (outcome := _run(reporter, call)):
            if outcome.state == "reboot-pending" and not outcome.exit_code:
                # The caller must be heard before the reboot, so that is left to the daemon.
                _start_daemon(host)
            return outcome.exit_code
    host.progress("this node has been provisioned; there is nothing to do")
    return verdict.recorded_exit_code(host) or 0


@contextlib.contextmanager
def _turn(host: Host, watcher: Watcher) -> Iterator[Reporter | None]:
    """The run lock, or None once there is a verdict.

    The lock alone will not do: before a reboot, its holder waits for this caller to end.
    """
    told = False
    with contextlib.ExitStack() as lock:
        reporter = None
        while not (reporter or has_own_verdict(host)):
            try:
                reporter = lock.enter_context(exclusively(host.quiet, watcher, wait=_POLL_SECONDS))
            except Failure as failure:
                if failure.code != ExitCode.TIMEOUT:
                    raise
                if not told:
                    host.progress(f"{failure.cause}; waiting for its verdict")
                    told = True
        yield reporter


def _run(reporter: Reporter, call: Call) -> StateReached | None:
    host = reporter.host
    try:
        with explained():
            leave_captured_image_behind(host)
            upstream = switch.is_upstream(host)
            provisioned = has_own_verdict(host) or provisioned_by_others(host)
            document = None if upstream or provisioned else call.payload(host)
    except Failure as failure:
        if provisioned_by_others(host):
            return None
        if accepted.load(host, "accepted"):
            raise
        if failure.code == ExitCode.IMDS and call.read:
            with contextlib.suppress(Failure):
                keep_for_retry(host, Request(call.payload(host)), failure)
        return refuse(reporter, call.source, failure)
    if upstream:
        _step_aside(reporter, call)
    if provisioned:
        return None
    if not document:
        raise Failure("this node has no payload", hint="Name one with --provision-config.")
    if _only_prepares(document) and is_ours(host) and host.files.exists(verdict.BASE_COMPLETE):
        return None
    _forget_bake(host)
    _wait_for_cloud_init(host.within(_CLOUD_INIT_PATIENCE))
    return provision(reporter, Request(document, discovered=not call.read))


def _forget_bake(host: Host) -> None:
    """Its payload is nothing to fall back on: a failure of the second stage is the verdict."""
    for slot in ("candidate", "accepted"):
        if (earlier := accepted.load(host, slot)) and _only_prepares(earlier.document):
            accepted.discard(host, slot)


def _wait_for_cloud_init(host: Host) -> None:
    """A boothook runs before cloud-init makes the accounts, mounts and files that a run builds on.

    Little time is lost, since containerd cannot start before the end of that stage either.
    """
    while host.time_left > 0 and _is_in_early_stage(host.files.text(_CLOUD_INIT_STATUS)):
        host.sleep(_POLL_SECONDS)


def _is_in_early_stage(status: str) -> bool:
    try:
        return json.loads(status)["v1"]["init"]["finished"] is None
    except (ValueError, LookupError, TypeError):
        return False


def _start_daemon(host: Host) -> None:
    try:
        Systemd(host).job("start", AGENT_UNIT, wait=False)
    except Failure as failure:
        host.warn(f"{failure.cause}; reboot the node, and then run `aks-node-agent apply`")


def _step_aside(reporter: Reporter, call: Call) -> None:
    host = reporter.host
    if call.starts_upstream and not switch.has_started_upstream(host):
        document = call.read() if call.read else None
        # A bake's secrets would end up in the image.
        switch.note_upstream_start(host, None if _only_prepares(document) else document)
    reporter.emit(StateReached("observing", hint=switch.HINT))
    raise LeftToUpstream


def _only_prepares(document: Document | None) -> bool:
    try:
        return bool(document and read_unvalidated(document).config.pre_provision_only)
    except BadPayload:
        return False
