"""A request's preview, in words that are safe to show."""

from dataclasses import dataclass, replace

from aks_node_agent.host.machine import Host
from aks_node_agent.run.enforce import host_for
from aks_node_agent.run.identity import is_live
from aks_node_agent.run.preview import preview
from aks_node_agent.run.request import Request, resolve
from aks_node_agent.run.scrub import Scrubber


@dataclass(frozen=True)
class Entry:
    phase: str
    key: str
    summary: str
    detail: str = ""
    needs_force: str = ""


def plan(host: Host, request: Request) -> list[Entry]:
    redact, warn = Scrubber(host), host.warn
    host = replace(host, warn=lambda text: warn(redact(text)))
    assignment = resolve(host, request, redact)
    live = is_live(host)
    entries = []
    for each in preview(host_for(host, assignment.config), assignment):
        if change := each.change:
            texts = change.summary, change.detail(), change.disruption if live else ""
        else:
            texts = f"{each.key}: {each.unknown}", "", ""
        entries.append(Entry(each.phase, each.key, *map(redact, texts)))
    return entries
