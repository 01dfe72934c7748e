"""systemd's units and journal, through systemctl and journalctl.

systemctl needs no bus in early boot, and it waits for its jobs. If the journal is missing or the
caller may not read it, reading it returns no lines.
"""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from aks_node_agent.config.failure import Failure
from aks_node_agent.config.text import excerpt, message_lines
from aks_node_agent.host.commands import ProgramMissing
from aks_node_agent.host.machine import Host

AGENT_UNIT = "aks-node-agent.service"
KUBELET_UNIT = "kubelet.service"
KUBELET_DISK_UNIT = "aks-kubelet-disk.service"
SWAP_UNIT = "aks-swapfile.service"

_PROPERTIES = (
    "LoadState,ActiveState,ExecMainStatus,Job,NRestarts,ExecMainStartTimestampMonotonic,"
    "UnitFileState"
)
_JOB_SECONDS = 120
_SECONDS_TO_SETTLE = 30
_OUTPUT_LINES = 2000
_LINK_NOTICE = re.compile(r"^Created symlink .*\n", re.MULTILINE)

AGENT_LOG_MATCH = "SYSLOG_IDENTIFIER=aks-node-agent"
"""The journalctl match for the agent's log, including `apply` and `provision` outside the unit."""
_KERNEL_LINES = 20_000


@dataclass(frozen=True)
class UnitState:
    load: str
    active: str
    exit_status: int
    has_job: bool
    keeps_restarting: bool = False
    """True for a unit in a crash loop, which is `active` for most of the time."""
    remembered_enablement: str = ""
    """For a unit that is in systemd's memory, this follows the disk only at a reload."""
    restarts: int = 0
    """systemd's own, since the unit was last stopped or reset."""

    @property
    def needs_reset(self) -> bool:
        """True if a start should follow `reset-failed`.

        systemd refuses to start a unit that has hit its start limit. And a restart that comes
        between two crashes keeps their count, so that the repaired unit would seem to loop.
        """
        return self.active == "failed" or self.restarts > 0

    @property
    def exists(self) -> bool:
        return self.load != "not-found"

    @property
    def running(self) -> bool:
        return self.active in ("active", "reloading")

    @property
    def stopped(self) -> bool:
        return self.active in ("inactive", "failed")

    @property
    def stays_stopped(self) -> bool:
        """False also while a start is queued, as at boot. `stop` cancels such a start."""
        return self.stopped and not self.has_job


@dataclass(frozen=True)
class Systemd:
    host: Host

    @property
    def booted(self) -> bool:
        return self.host.files.exists("/run/systemd/system")

    def state(self, unit: str) -> UnitState:
        return self.states(unit)[unit]

    def states(self, *units: str) -> dict[str, UnitState]:
        """Return the state of each unit, with one call."""
        return {unit: self._state_from(it) for unit, it in self.show(_PROPERTIES, units).items()}

    def show(self, names: str, units: Sequence[str]) -> dict[str, dict[str, str]]:
        """Return these properties of each unit. One of them must be one that every unit has."""
        if not units:  # systemctl would show the manager
            return {}
        shown = self.host.run("systemctl", "show", f"--property={names}", *units).stdout
        return dict(zip(units, map(_properties_in, shown.strip().split("\n\n")), strict=True))

    def _state_from(self, shown: dict[str, str]) -> UnitState:
        age = self.host.clock.now() - int(shown.get("ExecMainStartTimestampMonotonic", 0)) / 1e6
        restarts = int(shown.get("NRestarts", 0))
        looping = restarts > 1 and age < _SECONDS_TO_SETTLE
        return UnitState(
            shown["LoadState"],
            shown["ActiveState"],
            int(shown.get("ExecMainStatus", 0)),
            bool(shown.get("Job")),
            looping and shown["ActiveState"] != "inactive",
            shown.get("UnitFileState", ""),
            restarts,
        )

    def properties(self, unit: str, names: str) -> dict[str, str]:
        return _properties_in(
            self.host.run("systemctl", "show", f"--property={names}", unit).stdout
        )

    def manager_properties(self, names: str) -> dict[str, str]:
        return _properties_in(self.host.run("systemctl", "show", f"--property={names}").stdout)

    def has_job(self, unit: str) -> bool:
        """Return True if a start or stop of the unit is queued or running."""
        return bool(self.properties(unit, "Job").get("Job"))

    def keeps_restarting(self, unit: str) -> bool:
        return self.state(unit).keeps_restarting

    def has_in_memory(self, units: Iterable[str]) -> bool:
        """Return True if any of the units is loaded. Unlike `show`, this does not load them."""
        listed = self.host.run("systemctl", "list-units", "--all", "--no-legend", *units)
        return bool(listed.stdout.strip())

    def enablement(self, unit: str) -> str:
        """Return the unit file's state on disk: `enabled`, `disabled`, `masked`, `static`, etc."""
        return self.host.run("systemctl", "is-enabled", unit, check=False).stdout.strip()

    def enablements(self, *units: str) -> dict[str, str]:
        """Return each unit's `enablement`, with one call if all of them exist."""
        if len(units) > 1:
            found = self.host.run("systemctl", "is-enabled", *units, check=False).stdout.split()
            if len(found) == len(units):  # Before systemd 253, a missing unit ends the list.
                return dict(zip(units, found, strict=True))
        return {unit: self.enablement(unit) for unit in units}

    def is_out_of_date(self, *units: str) -> bool:
        """Return True if any unit's file or enablement has changed since systemd loaded it."""
        shown = self.show("NeedDaemonReload,UnitFileState", units)
        if any(it.get("NeedDaemonReload") == "yes" for it in shown.values()):
            return True
        remembered = {unit: was for unit, it in shown.items() if (was := it.get("UnitFileState"))}
        return remembered != self.enablements(*remembered)

    def set_enablement(self, verb: str, *units: str) -> None:
        """Run `enable`, `disable` or `unmask`, without the slow reload that they do by default."""
        self.host.run("systemctl", verb, "--no-reload", *units)

    def job(
        self, verb: str, unit: str, *, wait: bool = True, timeout: float = _JOB_SECONDS
    ) -> None:
        """Run `start`, `restart`, `reload` or `stop`. A failure quotes the unit's last log line."""
        if error := self.jobs(verb, [unit], wait=wait, timeout=timeout):
            raise self.failure(unit, f"failed to {verb}", error)

    def jobs(self, verb: str, units: Sequence[str], *, wait: bool, timeout: float) -> str:
        """Queue a job for each unit, or `enable --now` them. Return systemctl's error, if any."""
        options = ["--no-reload"] * verb.startswith("enable") + ["--no-block"] * (not wait)
        command = "systemctl", *verb.split(), *options, *units
        result = self.host.run(*command, timeout=timeout, check=False)
        errors = replace(result, stderr=_LINK_NOTICE.sub("", result.stderr))
        return "" if result.ok else errors.error_text or "it said nothing"

    def failure(self, unit: str, what: str, if_silent: str = "it said nothing") -> Failure:
        """Return a transient failure that quotes the unit's last message and carries its log."""
        log = self.log(unit, _OUTPUT_LINES)
        return Failure(
            f"{unit} {what}: {_last_message(log) or if_silent}",
            hint=f"See `journalctl -u {unit}`.",
            transient=True,
            output="\n".join(log),
        )

    def reset_failed(self, unit: str) -> None:
        self.host.run("systemctl", "reset-failed", unit)

    def reload_units(self) -> None:
        self.host.run("systemctl", "daemon-reload", timeout=_JOB_SECONDS)

    def log(self, unit: str, lines: int = 50) -> list[str]:
        """Return the last lines that the unit's own processes (not systemd) logged this boot."""
        # Ignore the deadline: a failure at the deadline still needs the log for its cause.
        host = replace(self.host, deadline=math.inf)
        options = ("--boot", "--quiet", "--output=cat", f"--lines={lines}")
        result = host.run("journalctl", *options, f"_SYSTEMD_UNIT={unit}", timeout=15, check=False)
        return [line for line in result.stdout.splitlines() if line.strip()]

    def last_log_line(self, unit: str) -> str:
        return _last_message(self.log(unit, _OUTPUT_LINES))


def _properties_in(text: str) -> dict[str, str]:
    return {name: value for name, _, value in (line.partition("=") for line in text.splitlines())}


def _last_message(log: list[str]) -> str:
    """Return the last line that is not a shell's trace, or else the last line."""
    return excerpt("".join((message_lines("\n".join(log)) or log)[-1:]))


def read_journal(
    host: Host, *matches: str, lines: int, output: str = "short-iso-precise", this_boot: bool = True
) -> list[str]:
    options = ("--quiet", f"--output={output}", f"--lines={lines}", *["--boot"] * this_boot)
    try:
        return host.run(
            "journalctl", *options, *matches, timeout=15, check=False
        ).stdout.splitlines()
    except ProgramMissing:
        return []


def gpu_driver_lines(host: Host, *, this_boot: bool = True) -> list[str]:
    """Return the kernel log lines of NVIDIA's modules, Xid errors included."""
    # Not --grep, which systemd may be built without.
    lines = read_journal(host, "_TRANSPORT=kernel", lines=_KERNEL_LINES, this_boot=this_boot)
    return [line for line in lines if "NVRM" in line or "nvidia" in line.lower()]
