"""Unit files and drop-ins, and the quoting that keeps a value as it is inside them."""

from collections.abc import Mapping, Sequence

from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.host.facts import SIGNATURE
from aks_node_agent.steps.file import File

UNIT_DIRECTORY = "/etc/systemd/system"

Sections = Mapping[str, Mapping[str, str | Sequence[str]]]
"""Section, then key, then a value or the values of a repeated key."""

_ESCAPES = {ord("\\"): "\\\\", ord('"'): '\\"', ord("%"): "%%"} | {
    code: f"\\x{code:02x}" for code in (*range(0x20), 0x7F)
}
_PLAIN = frozenset("/-_.,:=+@")


def unit_file(unit: str, sections: Sections, mode: int = 0o644) -> File:
    return File(f"{UNIT_DIRECTORY}/{unit}", unit_text(sections), mode)


def drop_in(unit: str, name: str, sections: Sections, mode: int = 0o644) -> File:
    return unit_file(f"{unit}.d/{name}", sections, mode)


def unit_text(sections: Sections) -> str:
    """Values are written as given: make them with `command_line`, `assignment` or `literal`."""
    lines = [f"# {SIGNATURE}"]
    for section, settings in sections.items():
        lines.append(f"\n[{section}]")
        for key, given in settings.items():
            for value in [given] if isinstance(given, str) else given:
                if "\n" in value.replace(" \\\n ", "") or "\r" in value or value.endswith("\\"):
                    raise Failure(f"the value for {key}= would span lines", ExitCode.BAD_INPUT)
                lines.append(f"{key}={value}")
    return "\n".join(lines) + "\n"


def command_line(*argv: str) -> str:
    """For ExecStart= and its kin. A long command gets a line per argument, to diff well."""
    words = [_quoted(word).replace("$", "$$") for word in argv]
    return (" \\\n    " if sum(map(len, words)) > 100 else " ").join(words)


def assignment(name: str, value: str) -> str:
    """For Environment= and DefaultEnvironment=."""
    return f'"{f"{name}={value}".translate(_ESCAPES)}"'


def environment_file(variables: Mapping[str, str]) -> str:
    """For EnvironmentFile=. Unquoted, which is how the tools that read AKS's files expect it."""
    if any("\n" in value for value in variables.values()):
        raise Failure("the value of a variable holds a line break", ExitCode.BAD_INPUT)
    escapes = str.maketrans({mark: f"\\{mark}" for mark in "\\\"'"})
    return "".join(f"{name}={value.translate(escapes)}\n" for name, value in variables.items())


def literal(value: str) -> str:
    """For settings that take one unquoted value, such as a path."""
    return value.replace("%", "%%")


def _quoted(word: str) -> str:
    if word and all(letter.isalnum() or letter in _PLAIN for letter in word):
        return word
    return f'"{word.translate(_ESCAPES)}"'
