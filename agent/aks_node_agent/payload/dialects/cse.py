"""The classic CSE command, Karpenter's script, and a plain file of their variables."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from aks_node_agent.config.model import NodeConfig
from aks_node_agent.payload import limits
from aks_node_agent.payload.dialects import cse_values, variables
from aks_node_agent.payload.dialects.cse_files import with_fields_of_files
from aks_node_agent.payload.dialects.protojson import structure
from aks_node_agent.payload.dialects.scalars import Unreadable
from aks_node_agent.payload.dialects.translation import Translation
from aks_node_agent.payload.envelopes import ShellText
from aks_node_agent.payload.findings import (
    BadPayload,
    Finding,
    closest,
    did_you_mean,
    error,
    shortened,
    warning,
)
from aks_node_agent.payload.syntax.shell import Assignment, parse_assignments
from aks_node_agent.payload.syntax.tree import bounded_copy

_LAST_WORDS = "provision_start.sh"
_FIRST_WORDS = "echo $(date),$(hostname)"
_ASSIGNED = re.compile(r"(?<![^\s;])([A-Z][A-Z0-9_]*) ?=")
# Anybody's script may set LOCATION or KUBERNETES_VERSION, but not these.
_TELLTALES = {
    "API_SERVER_NAME",
    "KUBE_CA_CRT",
    "GPU_INSTANCE_PROFILE",
    "NVIDIA_MIG_PROFILE_LAYOUT",
    "MIG_PROFILES",
}
_UNSET = ("", "<nil>")  # Go prints a pointer that was never set as <nil>.
_OTHER_NETWORKS = ("cilium", "antrea", "flannel")
_ULIMITS_PATH = "custom_linux_os_config.ulimit_config"

NAMES = {path: name for name, (path, _) in variables.MAPPED.items()} | {
    _ULIMITS_PATH: variables.ULIMITS,
    "custom_linux_os_config.sysctl_config": "SYSCTL_CONTENT",
    "kubelet_config.kubelet_config_file_config": "KUBELET_CONFIG_FILE_CONTENT",
}


def recognises(shell: ShellText) -> bool:
    text = shell.text
    names = set(_ASSIGNED.findall(text))
    if shell.is_script and _FIRST_WORDS not in text and _LAST_WORDS not in text:
        return bool(names & _TELLTALES)
    return _FIRST_WORDS in text or any(map(variables.is_known, names))


def translate(shell: ShellText) -> Translation:
    text = shell.text
    if _FIRST_WORDS in text and _LAST_WORDS not in text:
        message = f"the CSE command is cut off: it does not end by running {_LAST_WORDS}"
        raise BadPayload(error("", "syntax", message, "Copy the whole command."))
    is_script = _LAST_WORDS in text or shell.is_script
    assignments, findings = parse_assignments(text, is_script=is_script)
    values = {
        variables.ALIASES.get(name, name): assignment.value
        for name, assignment in assignments.items()
        if assignment.value not in _UNSET
    }
    findings += _check_variables(assignments)
    findings += _check_switches(values)
    config, unreadable = structure(_tree(values, findings), NodeConfig)
    return Translation(with_fields_of_files(config), findings + unreadable, NAMES)


def _tree(values: dict[str, str], findings: list[Finding]) -> dict[str, Any]:
    """The variables as the tree that JSON would give."""
    limits.check_values(sum(text.count(",") + text.count(" ") for text in values.values()))
    tree: dict[str, Any] = {"version": "v1"}
    if "MIG_PROFILES" in values:  # A command has both, and this one wins.
        values.pop("GPU_INSTANCE_PROFILE", None)
    for name in ("NETWORK_PLUGIN", "NETWORK_POLICY"):
        if values.get(name, "").lower() in _OTHER_NETWORKS:
            _put(tree, f"carried.{name.lower()}", values.pop(name).lower())

    def warner(path: str) -> cse_values.Warn:
        return lambda message: findings.append(warning(path, "stray-word", message))

    for name, (path, declared) in variables.MAPPED.items():
        if name in values:
            try:
                _put(tree, path, cse_values.field_value(declared, values[name], warner(path)))
            except Unreadable as problem:
                findings.append(replace(problem.finding, path=path))
    if text := values.get(variables.ULIMITS):
        _put(tree, _ULIMITS_PATH, cse_values.ulimits(text, warner(_ULIMITS_PATH)))
    tree["custom_ca_certs"] = _custom_cas(values)
    return dict(bounded_copy(tree))


def _put(tree: dict[str, Any], path: str, value: Any) -> None:
    *parents, name = path.split(".")
    for parent in parents:
        tree = tree.setdefault(parent, {})
    tree[name] = value


def _custom_cas(values: dict[str, str]) -> list[str]:
    matches = filter(None, map(variables.CUSTOM_CA.fullmatch, values))
    return [values[match[0]] for match in sorted(matches, key=lambda match: int(match[1]))]


def _check_variables(assignments: dict[str, Assignment]) -> Iterator[Finding]:
    guesses_left = limits.MAX_GUESSES
    for name, assignment in assignments.items():
        if name in variables.RETIRED:
            feature, asking = variables.RETIRED[name]
            if assignment.value not in _UNSET and re.fullmatch(asking, assignment.value.lower()):
                yield warning(name, "retired", f"asks for {feature}, which is retired; ignored")
        elif variables.is_known(name):
            if assignment.expands and name not in variables.DERIVED:
                hint = "Write the value itself, or put it in single quotes."
                yield warning(name, "not-expanded", "`$` and backticks are kept as text", hint)
        elif name.isupper() or name.upper() in variables.KNOWN:  # The rest are a script's own.
            guesses_left -= 1
            suggestion = closest(name, variables.KNOWN) if guesses_left >= 0 else ""
            message = f"unknown variable, ignored{did_you_mean(suggestion)}"
            yield warning(shortened(name), "unknown-field", message)


def _check_switches(values: dict[str, str]) -> Iterator[Finding]:
    for switch, governed in variables.SWITCHES.items():
        stated = [name for name in governed if name in values]
        if stated and values.get(switch, "").lower() == "false":
            message = f"is false, but {stated[0]} is set and is used"
            yield warning(switch, "contradiction", message, f"Empty {stated[0]} to turn it off.")
    found = len(_custom_cas(values))
    if values.get("CUSTOM_CA_TRUST_COUNT", str(found)) != str(found):
        message = f"does not match the {found} CUSTOM_CA_CERT_<n> variable(s), which are all used"
        yield warning("CUSTOM_CA_TRUST_COUNT", "contradiction", message)
