"""systemctl and journalctl. A unit exists once its file does, or once a test installs it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from aks_node_agent.host.commands import CommandResult
from tests.support.fakes import image, program

UNIT_DIRECTORIES = ("/etc/systemd/system", "/usr/lib/systemd/system", "/lib/systemd/system")
BOOT_ID = "/proc/sys/kernel/random/boot_id"
START_TIME = "Mon 2026-01-05 09:00:00 UTC"


@dataclass
class FakeUnit:
    active: str = "inactive"
    enablement: str = "disabled"
    shown_enablement: str = ""
    """For a unit in memory, the earlier one, from a change until the next reload."""
    queued: bool = False
    """A start job waits for other units. The state stays as it is, and a stop replaces the job."""
    starts: int = 0
    started_in: str = ""
    """The id of the boot in which it last started."""
    restarts: int = 0
    """Automatic ones, as NRestarts counts them."""
    exit_status: int = 0
    pid: int = 0
    fails_with: str = ""
    """Makes every start fail, with this line in the journal."""
    log: list = field(default_factory=list)
    on_start: Callable[[], object] = lambda: None
    loaded: dict | None = None
    """The unit's files while it is in systemd's memory: from its start until its stop."""
    started_with: dict = field(default_factory=dict)
    """The unit's files as systemd had loaded them at its last start."""


class Units(dict):
    def __missing__(self, name):
        return self.setdefault(name, FakeUnit())


@image
def booted_with_systemd(machine):
    machine.units = Units()
    machine.files.make_directory("/run/systemd/system")


@program("systemctl")
def systemctl(machine, command):
    verb, *names = (word for word in command.argv[1:] if not word.startswith("--"))
    if verb == "daemon-reload":
        for unit in machine.units.values():
            unit.shown_enablement = ""
        for name in filter(partial(_is_in_memory, machine), machine.units):
            machine.units[name].loaded = _files_of(machine, name)
        return None
    if verb == "list-units":
        return CommandResult(0, "\n".join(filter(partial(_is_in_memory, machine), names)))
    if verb == "show" and names:
        return CommandResult(0, "\n".join(_show(machine, name) for name in names))
    if not names:  # a reboot, or a question about the manager
        return _show_manager(command.argv) if verb == "show" else None
    if verb == "is-enabled":
        return _is_enabled(machine, names)
    return _change(machine, verb, names, command.argv)


def _change(machine, verb, names, argv):
    if verb in ("enable", "disable", "unmask"):
        refusal = _set_enablement(machine, verb, names)
        if refusal or "--now" not in argv:
            return refusal
        verb = {"enable": "start", "disable": "stop"}[verb]
    # Each unit gets its job, whatever becomes of the others'.
    results = [_job(machine, verb, name, "--no-block" not in argv) for name in names]
    if failed := [result for result in results if result]:
        return CommandResult(failed[0].status, "", "\n".join(it.stderr for it in failed))
    return None


def started_by(argv):
    """The units that a command line starts or restarts."""
    starts = argv[0] == "systemctl" and (argv[1] in ("start", "restart") or "--now" in argv)
    return [word for word in argv[2:] if starts and not word.startswith("--")]


@program("journalctl")
def journalctl(machine, command):
    return CommandResult(0, "\n".join(machine.units[command.argv[-1].partition("=")[2]].log))


def _is_enabled(machine, names):
    """Before systemd 253, as on Ubuntu 22.04, the answers end at the first missing unit."""
    states = []
    for name in names:
        if not _exists(machine, name) and machine.os == "ubuntu-22.04":
            error = f"Failed to get unit file state for {name}: No such file or directory"
            return CommandResult(1, "".join(states), error)
        states.append(
            f"{machine.units[name].enablement if _exists(machine, name) else 'not-found'}\n"
        )
    status = 0 if "enabled\n" in states else 4 if set(states) == {"not-found\n"} else 1
    return CommandResult(status, "".join(states))


def _set_enablement(machine, verb, names):
    """One unit that cannot be enabled keeps all of them as they are."""
    for name in names:
        if not _exists(machine, name):
            return CommandResult(1, "", f"Failed to {verb} unit: Unit file {name} does not exist.")
        if verb == "enable" and machine.units[name].enablement == "masked":
            return CommandResult(1, "", f"Failed to enable unit: Unit file {name} is masked.")
    for name in names:
        unit = machine.units[name]
        if _is_in_memory(machine, name):
            unit.shown_enablement = unit.shown_enablement or unit.enablement
        if verb != "unmask" or unit.enablement == "masked":
            unit.enablement = "enabled" if verb == "enable" else "disabled"
    return None


def _job(machine, verb, name, blocking):
    unit = machine.units[name]
    if verb != "stop" and not _exists(machine, name):
        return CommandResult(5, "", f"Failed to {verb} {name}: Unit {name} not found.")
    if verb in ("start", "restart") and _is_masked(unit):
        return CommandResult(1, "", f"Failed to {verb} {name}: Unit {name} is masked.")
    assert verb in ("start", "restart", "try-restart", "reload", "stop", "reset-failed"), verb
    if verb in ("start", "restart", "stop"):
        unit.queued = False
    if verb == "reset-failed":  # A restart that comes between two crashes keeps the count.
        unit.restarts = 0
    if verb == "stop" or (verb == "reset-failed" and unit.active == "failed"):
        unit.active, unit.loaded = "inactive", None
    elif verb in (("restart", "try-restart") if unit.active == "active" else ("start", "restart")):
        unit.starts += 1
        unit.started_in = machine.files.text(BOOT_ID)
        if not _is_in_memory(machine, name):
            unit.loaded = _files_of(machine, name)
        unit.started_with = unit.loaded or {}
        unit.active = "failed" if unit.fails_with else "active"
        if unit.fails_with:
            unit.log.append(unit.fails_with)
            return CommandResult(1, "", f"Job for {name} failed.") if blocking else None
        unit.on_start()
    return None


def _exists(machine, name):
    return any(machine.files.exists(f"{directory}/{name}") for directory in UNIT_DIRECTORIES)


def _is_masked(unit):
    return (unit.shown_enablement or unit.enablement) == "masked"


def _show_manager(argv):
    known = {"KernelTimestamp": START_TIME, "UserspaceTimestampMonotonic": 1_500_000}
    asked = argv[2].removeprefix("--property=").split(",")
    lines = (f"{known[it]}\n" if "--value" in argv else f"{it}={known[it]}\n" for it in asked)
    return CommandResult(0, "".join(lines))


def _show(machine, name):
    unit, exists = machine.units[name], _exists(machine, name)
    has_started = unit.started_in == machine.files.text(BOOT_ID)
    properties = {
        "Id": name,
        "ExecMainStartTimestamp": START_TIME if has_started else "n/a",
        "ExecMainStartTimestampMonotonic": int(has_started),
        "LoadState": ("masked" if _is_masked(unit) else "loaded") if exists else "not-found",
        "ActiveState": unit.active,
        "UnitFileState": (unit.shown_enablement or unit.enablement) if exists else "",
        "MainPID": unit.pid,
        "NRestarts": unit.restarts,
        "ExecMainStatus": unit.exit_status,
        "Job": "1" if unit.queued or unit.active == "activating" else "",
    }
    return "".join(f"{key}={value}\n" for key, value in properties.items())


def _is_in_memory(machine, name):
    unit = machine.units.get(name, FakeUnit())
    return unit.loaded is not None or unit.active != "inactive"


def _files_of(machine, name):
    patterns = [f"/etc/systemd/system/{name}{below}" for below in ("", ".d/*")]
    patterns.append(f"/run/systemd/system/{name}.d/*")
    return {path: machine.files.text(path) for it in patterns for path in machine.files.glob(it)}
