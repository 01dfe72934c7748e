"""Who provisions this VM: the agent, or AgentBaker as if the agent were not there."""

import base64
from typing import Any, get_args

from aks_node_agent.config.failure import Failure
from aks_node_agent.config.settings import Provisioner
from aks_node_agent.engine import store
from aks_node_agent.host import imds
from aks_node_agent.host.machine import Host
from aks_node_agent.payload.document import Document
from aks_node_agent.run.identity import is_ours, vm_id

TAG = "aks-node-agent-provisioner"
HINT = (
    "The switch is at `upstream`, so AgentBaker provisions this node. "
    "`aks-node-agent plan` shows what the agent would do differently."
)
RECORD = "upstream-payload"


def is_upstream(host: Host) -> bool:
    """Whichever of the two has begun keeps the node. Ask only while holding the run lock."""
    if is_ours(host):
        return False
    return has_started_upstream(host) or (_tag(host) or host.settings.provisioner) == "upstream"


def has_started_upstream(host: Host) -> bool:
    return host.files.exists(_started_path(host))


def note_upstream_start(host: Host, payload: Document | None) -> None:
    """A `payload` that is in no file is kept, or `plan` would have nothing to compare."""
    if payload:
        content = base64.b64encode(payload.content).decode()
        store.save(
            host, RECORD, {"vm_id": vm_id(host), "source": payload.source, "content": content}
        )
    host.files.write(_started_path(host), b"")


def upstream_payload(host: Host) -> Document | None:
    def build(record: dict[str, Any]) -> Document | None:
        document = Document(record["source"], base64.b64decode(record["content"]))
        return document if record["vm_id"] == vm_id(host) else None

    return store.load(host, RECORD, build)


def _tag(host: Host) -> str:
    try:
        instance = imds.instance(host)
    except Failure as failure:
        if host.settings.provisioner == "agent":
            raise  # a run would only wait as long again, and fail for the same cause
        host.warn(f"{failure.cause}; going by the setting `provisioner`")
        return ""
    value = instance.tag(TAG).strip().lower() if instance else ""
    if value and value not in get_args(Provisioner):
        host.warn(f"the tag {TAG} is neither `agent` nor `upstream`, and is ignored")
        return ""
    return value


def _started_path(host: Host) -> str:
    return f"{host.settings.run_dir}/upstream-started"
