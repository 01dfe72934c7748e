"""The proxy, for logins, for every unit and for apt."""

import shlex
import string
from collections.abc import Iterator
from dataclasses import replace
from urllib.parse import quote

from aks_node_agent.config.model import NodeConfig
from aks_node_agent.config.proxy import proxy_variables
from aks_node_agent.engine.outline import Item
from aks_node_agent.host.facts import Facts
from aks_node_agent.phases.os.shared import conf_file
from aks_node_agent.steps.file import File
from aks_node_agent.steps.lines import Lines
from aks_node_agent.steps.unit_file import assignment, unit_text

_FOR_UNITS = "/etc/systemd/system.conf.d/proxy.conf"
PROXY_KEYS = (f"file:{_FOR_UNITS}",)


def proxy(config: NodeConfig, facts: Facts) -> Iterator[Item]:
    if not (variables := proxy_variables(config)):
        return
    # PAM, systemd and shells all read single quotes alike.
    lines = (f"{name}={shlex.quote(value)}" for name, value in variables.items())
    yield Lines("/etc/environment", tuple(lines))
    assignments = [assignment(name, value) for name, value in variables.items()]
    secret = any("@" in value for value in variables.values())
    mode = 0o600 if secret else 0o644
    yield File(
        _FOR_UNITS, unit_text({"Manager": {"DefaultEnvironment": assignments}}), mode, secret
    )
    if facts.distro.apt:
        yield replace(conf_file("/etc/apt/apt.conf.d/95proxy", _apt_settings(variables)), mode=mode)


def _apt_settings(variables: dict[str, str]) -> Iterator[str]:
    # apt's strings have no escapes, but a URL may spell any character with a percent sign.
    plain = string.punctuation.replace('"', "")
    for scheme in ("http", "https"):
        if url := variables.get(f"{scheme}_proxy"):
            complete = url if "://" in url else f"http://{url}"
            yield f'Acquire::{scheme}::proxy "{quote(complete, safe=plain)}";'
