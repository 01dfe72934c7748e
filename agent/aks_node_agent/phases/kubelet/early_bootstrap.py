"""The step that lets the secure TLS bootstrap client work beside the phases before `join`.

It only saves time: kubelet's start waits for the client, and runs it again if it has failed.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar

from aks_node_agent.config.failure import Failure
from aks_node_agent.config.model.node import NodeConfig
from aks_node_agent.engine.step import Change, OnFailure, Step
from aks_node_agent.engine.units import RELOAD_UNITS
from aks_node_agent.host.facts import Facts
from aks_node_agent.host.kubernetes import KUBECONFIG, ApiServer
from aks_node_agent.host.machine import Host
from aks_node_agent.host.systemd import Systemd
from aks_node_agent.phases.kubelet.credentials import (
    BOOTSTRAP_CLIENT,
    SECURE_BOOTSTRAP_UNIT,
    bootstraps_securely,
    cluster_entry,
)

_API_SECONDS = 1


def steps(config: NodeConfig, facts: Facts) -> Iterator[Step]:
    if bootstraps_securely(config) and facts.awaits_first_node_payload:
        yield _StartClient(config, on_failure=OnFailure.WARN)


@dataclass(frozen=True)
class _StartClient(Step):
    config: NodeConfig = field(repr=False)

    previewed: ClassVar[bool] = False

    @property
    def key(self) -> str:
        return "action:early-bootstrap"

    @property
    def prerequisites(self) -> tuple[Step, ...]:
        return (RELOAD_UNITS,)

    def diff(self, host: Host) -> Change | None:
        if host.files.exists(KUBECONFIG) or not host.files.exists(BOOTSTRAP_CLIENT):
            return None
        systemd = Systemd(host)
        state = systemd.state(SECURE_BOOTSTRAP_UNIT)
        if state.active != "inactive" or state.has_job or not self._cluster_answers(host):
            return None
        return Change(
            f"start {SECURE_BOOTSTRAP_UNIT}",
            lambda: systemd.job("start", SECURE_BOOTSTRAP_UNIT, wait=False),
        )

    def _cluster_answers(self, host: Host) -> bool:
        """Until a new cluster does, the client would only use up its time limits."""
        try:
            server = ApiServer(host.within(_API_SECONDS), cluster_entry(self.config))
            return server.status("/version") < 500
        except Failure:
            return False
