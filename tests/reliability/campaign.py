"""Interrupts a run at every operation, at the cost of one run.

A kill runs no clean-up, so all that it leaves is the machine as it was at that moment. The machine
is therefore copied before and after each operation of one undisturbed run, and the agent is
started on each copy that differs from the one before it. A resumed run that ends a phase just as
an earlier run did is not followed further, since the rest would be that run again.

Prefetch work runs to its end where its thread would start, so its writes come in a fixed order and
every later copy holds what it has cached.
"""

import contextlib
import json
import os
import pickle
import re
import stat
import sys
from copy import deepcopy
from dataclasses import dataclass, field, replace
from threading import Thread
from unittest import mock

from aks_node_agent.engine.converge import Engine
from aks_node_agent.engine.events import PhaseFinished, PhaseStarted, Progress, StepFinished
from aks_node_agent.engine.units import RELOAD_UNITS
from aks_node_agent.gpu.nvml.client import _Child
from aks_node_agent.report.reporter import Reporter
from aks_node_agent.report.status import fold
from tests.support.fakes.systemd import started_by
from tests.support.paths import RESULT

STATE = "/var/lib/aks-node-agent"
STAGED = ".aks-new"
# Logs, the status and what health checks note: no run hangs on them.
_REPORTS = re.compile(
    r"/run/aks-node-agent/\.?(status\.json|health\.json|metrics\.prom|run\.lock|mig\.lock)"
    r"|/var/log/azure/(cluster-provision\.log|Microsoft\.Azure\.Extensions\.CustomScript/)"
)
_KEYS_AND_TIMES = re.compile(rf"{STATE}/(runs/\d+|timeline)\.json$|.*/kubeletserver\.(crt|key)$")
_DAEMON_STARTED = "/run/aks-node-agent/daemon-started"
_FILE_EVENTS = {
    **dict.fromkeys(("os.mkdir", "os.remove", "os.rmdir", "os.chmod", "shutil.rmtree"), 0),
    **dict.fromkeys(("os.rename", "os.link", "os.symlink"), 1),
}
_QUERIES = {"show", "is-enabled", "list", "list-units", "--show", "--query", "--version", "--boot"}
_READ_AT_START = {
    "containerd.service": ("/etc/containerd/config.toml", "/etc/ssl/certs/ca-certificates.crt"),
    "kubelet.service": ("/etc/default/kubelet", "/opt/bin/kubelet", "/etc/kubernetes/azure.json"),
}
_UNIT_FIELDS = ("active", "enablement", "shown_enablement", "started_with")

_file_watchers = []


def _audit(event, arguments):
    if not _file_watchers:
        return
    if event in _FILE_EVENTS:
        path = arguments[_FILE_EVENTS[event]]
    elif event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
        path = arguments[0]
    else:
        return
    if not isinstance(path, int):
        _file_watchers[-1](event, os.fspath(path))


sys.addaudithook(_audit)


@contextlib.contextmanager
def before_each_write(machine, watcher):
    """Calls `watcher(event, path)` before the agent's every change to the machine's files."""
    root = str(machine.files.root)

    def under_root(event, path):
        if path.startswith(root):
            watcher(event, path.removeprefix(root))

    _file_watchers.append(under_root)
    try:
        yield
    finally:
        _file_watchers.pop()


@dataclass(frozen=True)
class Copy:
    files: dict
    """For each path, its type and mode, and its content."""
    software: bytes
    gpus: bytes
    moment: str = field(default="", compare=False)

    def covers(self, earlier):
        """It is the same but for logs, or worse only by a temporary file that lies about."""
        changed = {path for path, _ in self.files.items() ^ earlier.files.items()}
        return (self.software, self.gpus) == (earlier.software, earlier.gpus) and all(
            _REPORTS.match(path) or (path.endswith(STAGED) and path in self.files)
            for path in changed
        )


@dataclass
class Recording:
    operations: int = 0
    copies: list = field(default_factory=list)
    phase_ends: list = field(default_factory=list)
    outcome: dict = field(default_factory=dict)


class InlineThread(Thread):
    """Does its work inside `start`."""

    def start(self):
        self.run()

    def join(self):
        pass


class _Rejoined(BaseException):
    """A resumed run has come to a state from which another has gone on to the end."""


@contextlib.contextmanager
def _without_progress_reports():
    """Nobody reads them here, and they are a third of a run's work."""
    emit = Reporter.emit

    def quietly(reporter, event):
        if isinstance(event, PhaseStarted | PhaseFinished | StepFinished):
            reporter.status = fold(reporter.status, event, 0)
        elif not isinstance(event, Progress):
            emit(reporter, event)

    with mock.patch.object(Reporter, "emit", quietly):
        yield


class Bench:
    """A FakeMachine with GPUs that can be copied, put back and compared."""

    def __init__(self, agent, nvml, monkeypatch):
        self.agent, self.machine, self.nvml = agent, agent.machine, nvml
        self._root = str(agent.files.root)
        self._read_at_start = {}
        self._around = lambda _what: contextlib.nullcontext()
        self._after_phase = lambda _state: None
        self._intercept_commands()
        self._intercept_phases(monkeypatch)
        self._share_one_nvml_child(monkeypatch)

    def close(self):
        _Child.end(self._nvml_child)

    def record(self, run):
        recording, last = Recording(), None

        def copy(moment):
            nonlocal last
            now = self.copy(moment)
            if last and now.covers(last):
                recording.copies.pop()
            recording.copies.append(last := now)

        @contextlib.contextmanager
        def around(what):
            recording.operations += 1
            copy(f"before {what}")
            yield
            copy(f"after {what}")

        def write(event, path):
            recording.operations += 1
            in_vain = event == "os.remove" and not os.path.lexists(self._root + path)
            if not (in_vain or _REPORTS.match(path)):
                copy(f"before {event} {path}")

        usual, self._around = self._around, around
        self._after_phase = lambda state: recording.phase_ends.append(state())
        with before_each_write(self.machine, write):
            run()
        self._around, self._after_phase = usual, lambda _state: None
        copy("at the end")
        recording.outcome = self.outcome()
        return recording

    def resume_from_each(self, copies, recording, resume):
        """For each copy that does not end as the recording did: its moment, and what differs."""
        known, faults = list(recording.phase_ends), {}
        for copy in copies:
            passed = []

            def after_phase(state, passed=passed):
                if (now := state()) in known:
                    raise _Rejoined
                passed.append(now)

            self.restore(copy)
            self._after_phase = after_phase
            with contextlib.suppress(_Rejoined), _without_progress_reports():
                resume()
                if found := differences(self.outcome(), recording.outcome):
                    faults[copy.moment] = found
                    continue
            known.extend(passed)
        self._after_phase = lambda _state: None
        return faults

    def copy(self, moment=""):
        return Copy(
            self._scan(), pickle.dumps(self._software()), self.nvml.path.read_bytes(), moment
        )

    def restore(self, copy):
        self._restore_files(copy.files)
        software = pickle.loads(copy.software)
        units = software.pop("units")
        for name in {*units, *self.machine.units}:
            blank = {"active": "inactive", "enablement": "disabled", "started_with": {}}
            vars(self.machine.units[name]).update(units.get(name, blank))
        self.agent.api.nodes, self._read_at_start = software.pop("nodes"), software.pop("read")
        vars(self.machine).update(software)
        with self.nvml.path.open("r+b") as state:  # in place: the library has it mapped
            state.write(copy.gpus)

    def outcome(self):
        """All that two runs must agree on: everything but keys, UUIDs and times."""
        status, verdict, software = (
            self.agent.status,
            self.agent.verdict,
            deepcopy(self._software()),
        )
        files = {
            path: (oct(mode), _steady(path, content))
            for path, (mode, content) in self._scan().items()
            if not _is_incidental(path)
        }
        for node in software["nodes"].values():
            for condition in node["status"]["conditions"]:
                condition.update(lastHeartbeatTime="", lastTransitionTime="")
        return {
            **files,
            **software.pop("units"),
            **{f"what {unit} has read": read for unit, read in software.pop("read").items()},
            **software,
            "gpus": self._partitions(),
            "status": (status.state, status.exit_code, status.error, status.warnings),
            "phases": [(phase.name, phase.state) for phase in status.phases],
            "verdict": (verdict["ExitCode"], verdict["Error"], "reboot" in verdict["Output"]),
        }

    def _software(self):
        machine = self.machine
        units = {
            name: {each: getattr(unit, each) for each in _UNIT_FIELDS}
            for name, unit in sorted(machine.units.items())
            if (unit.active, unit.enablement) != ("inactive", "disabled")
        }
        shared = ("images", "packages")
        return {
            "nvidia": replace(machine.nvidia, installed_from=[], builds=0),
            **{name: getattr(machine, name) for name in shared},
            "units": units,
            "nodes": self.agent.api.nodes,
            "read": self._read_at_start,
        }

    def _partitions(self):
        return [
            (
                gpu["mig"],
                sorted((i["start"], i["profile"], i["computes"]) for i in gpu["instances"]),
            )
            for gpu in self.nvml.show()["gpus"]
        ]

    def _scan(self):
        found, directories = {}, [self._root]
        while directories:
            for entry in list(os.scandir(directories.pop())):
                mode = entry.stat(follow_symlinks=False).st_mode
                if stat.S_ISDIR(mode):
                    directories.append(entry.path)
                found[entry.path.removeprefix(self._root)] = mode, _content(entry.path, mode)
        return found

    def _restore_files(self, wanted):
        found = self._scan()
        for path in sorted(
            (path for path in found if found[path] != wanted.get(path)), reverse=True
        ):
            if not stat.S_ISDIR(found[path][0]):
                os.unlink(self._root + path)  # noqa: PTH108
            elif path not in wanted:
                os.rmdir(self._root + path)  # noqa: PTH106
        for name in sorted(path for path in wanted if wanted[path] != found.get(path)):
            path, (mode, content) = self.machine.files.path(name), wanted[name]
            if stat.S_ISLNK(mode):
                path.symlink_to(content)
                continue
            if stat.S_ISDIR(mode):
                path.mkdir(exist_ok=True)
            else:
                path.write_bytes(content)
            path.chmod(stat.S_IMODE(mode))

    def _intercept_commands(self):
        """Also notes what each service read as it started, which shows up a forgotten restart."""
        machine = self.machine

        def intercepted(program):
            def run(_machine, command):
                if _QUERIES & {*command.argv}:
                    return program(machine, command)
                starts = {unit: machine.units[unit].starts for unit in started_by(command.argv)}
                with self._around(" ".join(command.argv[:6])):
                    with before_each_write(machine, lambda *_: None):  # not the agent's writes
                        result = program(machine, command)
                    for unit, before in starts.items():
                        if machine.units[unit].starts != before:
                            self._read_at_start[unit] = self._inputs_of(unit)
                    if command.argv[:3] == ("nvidia-ctk", "cdi", "generate"):
                        self._read_at_start["nvidia-ctk"] = self._partitions()
                return result

            return run

        machine.programs = {name: intercepted(each) for name, each in machine.programs.items()}

    def _intercept_phases(self, monkeypatch):
        converge = Engine.converge

        def intercepted(engine, phase, build_plan):
            changes = len(engine._ledger.changes)
            converge(engine, phase, build_plan)
            if len(engine._ledger.changes) > changes:
                self._after_phase(lambda: self._state_of_run(phase, engine._ledger))

        monkeypatch.setattr(Engine, "converge", intercepted)

    def _state_of_run(self, phase, ledger):
        """All that the phases still to come depend on, the engine's memory included."""
        files = {path: it for path, it in self._scan().items() if not _is_incidental(path)}
        del files[f"{STATE}/ledger.json"]
        unanswered = {key: {*ledger.changes[mark:]} for key, mark in ledger.answered.items()}
        # A follower that has had its turn gets no other, but for the reload before each unit.
        pending = {*ledger.changes}, unanswered.get(RELOAD_UNITS.key)
        software, warnings = deepcopy(self._software()), self.agent.status.warnings
        return phase, dict(ledger.owned), pending, software, self._partitions(), warnings, files

    def _inputs_of(self, unit):
        if unit.startswith(("nvidia-device-plugin", "nvidia-dcgm")):
            return self._partitions()
        return [self.machine.files.read(path) for path in _READ_AT_START.get(unit, ())]

    def _share_one_nvml_child(self, monkeypatch):
        """Starting Python would take most of each run's time."""
        child = self._nvml_child = _Child(self.machine.host)

        def ask(function, arguments, _seconds):
            reads = function in ("identify", "read")
            with contextlib.nullcontext() if reads else self._around(f"{function}{arguments}"):
                return _Child.ask(child, function, arguments, 60)

        child.ask, child.end = ask, lambda: None
        monkeypatch.setattr("aks_node_agent.gpu.nvml.client._Child", lambda _host: child)


def _content(path, mode):
    if stat.S_ISLNK(mode):
        return os.readlink(path)  # noqa: PTH115
    if stat.S_ISDIR(mode):
        return None
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 1 << 18)
    finally:
        os.close(descriptor)


def _is_incidental(path):
    return _REPORTS.match(path) or _KEYS_AND_TIMES.match(path) or path == _DAEMON_STARTED


def _steady(path, content):
    if path == f"{STATE}/ledger.json":
        return {**json.loads(content), "crc32": None}  # the order of its entries may differ
    if path == f"{STATE}/artifacts.json":
        return json.loads(content)["receipts"]
    return None if path == RESULT else content


def _contrast(found, wanted):
    start = max(0, len(os.path.commonprefix([found, wanted])) - 40)  # noqa: RUF071
    return f"{found[start:][:160]} in place of {wanted[start:][:160]}"


def differences(found, wanted):
    return {
        key: _contrast(repr(found.get(key)), repr(wanted.get(key)))
        for key in found.keys() | wanted.keys()
        if found.get(key) != wanted.get(key)
    }
