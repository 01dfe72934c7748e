"""Steps for systemd units, and the writing and quoting of unit files and drop-ins.

Unit names are given in full: `kubelet.service`.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.engine.actions import RunIfNeeded
from aks_node_agent.engine.files import File
from aks_node_agent.engine.retry import FIRST_START, LOCAL, Retry
from aks_node_agent.engine.step import Change, Claim, OnFailure, Step
from aks_node_agent.host.facts import SIGNATURE
from aks_node_agent.host.machine import Host
from aks_node_agent.host.systemd import Systemd, UnitState

UNIT_DIRECTORY = "/etc/systemd/system"

Sections = Mapping[str, Mapping[str, str | Sequence[str]]]
"""A unit file's settings by section and key. A repeated key has a sequence of values."""

_ESCAPES = {ord("\\"): "\\\\", ord('"'): '\\"', ord("%"): "%%"} | {
    code: f"\\x{code:02x}" for code in (*range(0x20), 0x7F)
}
_PLAIN = frozenset("/-_.,:=+@")

_UNIT_FILES = f"file:{UNIT_DIRECTORY}/"
# Matches no file of a template or of a whole unit type. No phase names a unit by an alias.
_FILE_OF_ONE_UNIT = re.compile(rf"{_UNIT_FILES}([\w-]*\w\.(?!d/)[a-z]+)(\.d/.*)?")

# By what `systemctl is-enabled` prints. Older versions print nothing for a missing unit.
_ENABLING = {
    "disabled": ["enable"],
    "enabled-runtime": ["enable"],
    "not-found": ["enable"],
    "": ["enable"],
    "masked": ["unmask", "enable"],
}


def unit_file(unit: str, sections: Sections, mode: int = 0o644) -> File:
    return File(f"{UNIT_DIRECTORY}/{unit}", unit_text(sections), mode)


def drop_in(unit: str, name: str, sections: Sections, mode: int = 0o644) -> File:
    return unit_file(f"{unit}.d/{name}", sections, mode)


def unit_text(sections: Sections) -> str:
    """Return a unit file's text. Escape values with `command_line`, `assignment` or `literal`."""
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
    """Quote a command for an Exec*= key. A long one gets a line per argument, to diff well."""
    words = [_quoted(word).replace("$", "$$") for word in argv]
    return (" \\\n    " if sum(map(len, words)) > 100 else " ").join(words)


def assignment(name: str, value: str) -> str:
    """Quote a variable for Environment= or DefaultEnvironment=."""
    return f'"{f"{name}={value}".translate(_ESCAPES)}"'


def environment_file(variables: Mapping[str, str]) -> str:
    """Return the text for an EnvironmentFile=, unquoted as tools that read AKS's files expect."""
    if any("\n" in value for value in variables.values()):
        raise Failure("the value of a variable holds a line break", ExitCode.BAD_INPUT)
    escapes = str.maketrans({mark: f"\\{mark}" for mark in "\\\"'"})
    return "".join(f"{name}={value.translate(escapes)}\n" for name, value in variables.items())


def literal(value: str) -> str:
    """Escape the value of a setting that takes one unquoted value, such as a path."""
    return value.replace("%", "%%")


def _quoted(word: str) -> str:
    if word and all(letter.isalnum() or letter in _PLAIN for letter in word):
        return word
    return f'"{word.translate(_ESCAPES)}"'


class _Reload(RunIfNeeded):
    def needs_refresh(self, host: Host, changed: Sequence[str]) -> bool:
        """Return False if the changed files belong only to units that systemd has not loaded.

        systemd reads such a unit from the disk when it is next needed.
        """
        files = [found for key in changed if (found := _FILE_OF_ONE_UNIT.fullmatch(key))]
        if len(files) < len(changed):
            return True
        # Not NeedDaemonReload, which misses a first drop-in: github.com/systemd/systemd/pull/33963
        return Systemd(host).has_in_memory(sorted({found[1] for found in files}))


RELOAD_UNITS = _Reload(
    "daemon-reload",
    "reload systemd's units",
    lambda host: Systemd(host).reload_units(),
    triggered_by=(f"{_UNIT_FILES}*", "file:/etc/systemd/system.conf.d/*"),
    code=ExitCode.UNIT_START,
    retry=LOCAL,
)


class _ShowEnablement(RunIfNeeded):
    needs_all: ClassVar[bool] = True

    def needs_refresh(self, host: Host, changed: Sequence[str]) -> bool:
        units = dict.fromkeys(key.removeprefix("unit:") for key in changed)
        return Systemd(host).is_out_of_date(*units)


SHOW_ENABLEMENT = _ShowEnablement(
    "show-enablement",
    "have systemd show which units are enabled",
    lambda host: Systemd(host).reload_units(),
    triggered_by=("unit:*",),
    on_failure=OnFailure.WARN,
    retry=LOCAL,
)
"""The reload that ends a run. Until then, `systemctl status` shows a unit's old enablement."""
END_OF_RUN = SHOW_ENABLEMENT.key
"""The `needed_by` of a unit that no step waits for."""


def files_of(unit: str) -> tuple[str, str]:
    """Return `triggered_by` patterns for the unit's own file and its drop-ins."""
    return f"{_UNIT_FILES}{unit}", f"{_UNIT_FILES}{unit}.d/*"


@dataclass(frozen=True, kw_only=True)
class _UnitStep(Step):
    code: ExitCode = ExitCode.UNIT_START
    retry: Retry = LOCAL


@dataclass(frozen=True)
class Unit(_UnitStep):
    """A step that enables and starts a unit, and restarts it when a `triggered_by` key changes.

    A oneshot counts as running only with RemainAfterExit=yes.
    """

    name: str
    enable: bool = True
    start: bool = True
    wait: bool = True
    """If False, the job is only queued and its result is not checked, so add a Probe."""
    timeout: float = 120
    on_change: str = "restart"
    first_retry: Retry | None = field(default=FIRST_START, kw_only=True)

    batched: ClassVar[bool] = True
    """False for a subclass with its own `diff`, which a batch would not call."""

    @property
    def key(self) -> str:
        return f"unit:{self.name}"

    @property
    def prerequisites(self) -> tuple[Step, ...]:
        # Enabling works from the files, so the reload can wait for the next unit that starts.
        return (RELOAD_UNITS,) if self.start else ()

    @property
    def claim(self) -> Claim:
        return Claim("unit", self.name, "running" if self.start else "")

    def diff(self, host: Host) -> Change | None:
        return self._change(host, pending=False)

    def refresh(self, host: Host) -> Change | None:
        return self._change(host, pending=True)

    def enabling(self, enablement: str) -> list[str]:
        return list(_ENABLING.get(enablement, [])) if self.enable else []

    def verbs(self, state: UnitState, enablement: str, *, pending: bool) -> list[str]:
        """Return what `systemctl` has to do to a unit in this state."""
        if self.start and pending and not state.stopped:
            return [*self.enabling(enablement), self.on_change]
        return [*self.enabling(enablement), *["start"] * self.is_down(state)]

    def summary(self, verbs: Sequence[str]) -> str:
        return f"{' and '.join(verbs)} {self.name}"

    def _change(self, host: Host, *, pending: bool) -> Change | None:
        systemd = Systemd(host)
        enablement = systemd.enablement(self.name) if self.enable else ""
        if not (self.start or self.enabling(enablement)):
            return None
        state = systemd.state(self.name)
        if not (verbs := self.verbs(state, enablement, pending=pending)):
            return None
        return Change(
            self.summary(verbs),
            lambda: self._do(systemd, verbs, state),
            explain=lambda: self._why_down(systemd),
        )

    def is_down(self, state: UnitState) -> bool:
        coming = not self.wait and not state.stays_stopped
        return self.start and not (state.running or coming)

    def _do(self, systemd: Systemd, verbs: list[str], before: UnitState) -> None:
        if not before.exists:
            raise Failure(f"{self.name} is not installed", hint="Add it to the image.")
        if before.needs_reset and {"start", "restart"} & {*verbs}:
            systemd.reset_failed(self.name)
        for verb in verbs:
            if verb in ("enable", "unmask"):
                systemd.set_enablement(verb, self.name)
                if verb == "unmask":
                    systemd.reload_units()
            else:
                systemd.job(verb, self.name, wait=self.wait, timeout=self.timeout)

    def _why_down(self, systemd: Systemd) -> Failure | None:
        if not self.is_down(systemd.state(self.name)):
            return None
        return systemd.failure(self.name, "does not stay up")


@dataclass(frozen=True)
class Stopped(_UnitStep):
    """A step that stops and disables a unit and clears its failure. A missing unit is accepted."""

    name: str
    disruption: str = ""
    """What running workloads lose if the unit has to be stopped."""

    @property
    def key(self) -> str:
        return f"unit:{self.name}"

    def diff(self, host: Host) -> Change | None:
        systemd = Systemd(host)
        state = systemd.state(self.name)
        enabled = state.exists and systemd.enablement(self.name) == "enabled"
        if state.active == "inactive" and not (state.has_job or enabled):
            return None

        def stop() -> None:
            if enabled:
                systemd.set_enablement("disable", self.name)
            if not state.stays_stopped:
                systemd.job("stop", self.name)
            if systemd.state(self.name).active == "failed":
                systemd.reset_failed(self.name)

        disruption = "" if state.stopped else self.disruption
        return Change(f"stop and disable {self.name}", stop, disruption=disruption)
