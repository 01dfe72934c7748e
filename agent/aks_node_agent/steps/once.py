"""For work that leaves nothing behind by which to tell that it was done."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field

from aks_node_agent.engine.step import Change, Step
from aks_node_agent.host.machine import Host


@dataclass(frozen=True)
class Once(Step):
    """Runs `action` until it has succeeded once with these `inputs`."""

    name: str
    summary: str
    action: Callable[[Host], object]
    inputs: tuple[str, ...] = field(repr=False)

    @property
    def key(self) -> str:
        return f"action:{self.name}"

    def diff(self, host: Host) -> Change | None:
        stamp = f"{host.settings.state_dir}/done/{self.name}"
        digest = hashlib.sha256(repr(self.inputs).encode()).hexdigest()
        if host.files.text(stamp) == digest:
            return None

        def run() -> None:
            self.action(host)
            host.files.flush()
            host.files.write(stamp, digest, 0o600)

        return Change(self.summary, run)
