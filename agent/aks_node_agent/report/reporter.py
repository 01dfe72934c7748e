"""Hands each event, with its secrets hidden, to everything that reports on a run."""

import contextlib
import textwrap
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import datetime, timezone
from functools import cached_property
from threading import RLock
from typing import TypeVar

from aks_node_agent.config.redactor import Redactor
from aks_node_agent.engine import events
from aks_node_agent.host.machine import Host
from aks_node_agent.host.records import PROVISION_LOG, Record
from aks_node_agent.report.boot_times import BootTimes, read_boot_times
from aks_node_agent.report.journal import Line, journal_logger, line_for
from aks_node_agent.report.platform import write_guest_event, write_result
from aks_node_agent.report.status import Status, fold, read_status, write_status

CONSOLE = "/dev/console"

Watcher = Callable[[Line], None]
T = TypeVar("T")
_REPEATED = (events.Warned, events.GpusSeen, events.LayoutInForce)


class Reporter:
    """Writes the status file and the logs. Use it only while holding the run lock."""

    def __init__(self, host: Host, watcher: Watcher | None = None) -> None:
        self.status = read_status(host) or Status()
        self.redact = Redactor()
        self.unpublished = False
        self._host = host
        self._created = host.clock.now()
        self._watcher = watcher
        self._journal = journal_logger(host, stderr_otherwise=watcher is None)
        self._recent: deque[str] = deque(maxlen=60)
        self._run_started: float | None = None
        self._closed = False
        self._lock = RLock()  # downloads report from their own threads

    @property
    def host(self) -> Host:
        """The host, with its progress and warnings sent to this reporter."""
        return replace(
            self._host,
            progress=lambda text: self.emit(events.Progress(text)),
            warn=lambda text: self.emit(events.Warned(text)),
        )

    @property
    def seconds(self) -> float:
        """The time since the run lock was taken."""
        return self._host.clock.now() - self._created

    @cached_property
    def boot_times(self) -> BootTimes:
        """Read when a run's result first needs them."""
        return read_boot_times(self._host)

    def emit(self, event: events.RunEvent) -> None:
        with self._lock:
            if self._closed or (isinstance(event, _REPEATED) and not self.is_news(event)):
                return
            self._record(event)
            instant = isinstance(event, events.Progress) and event.instant
            if not (instant or isinstance(event, events.StepFinished)):
                self._publish()

    def log_warning(self, text: str) -> None:
        """Log a warning that is to leave the status as it is."""
        self._log(Line(self.redact(text), "warning"), "")

    def log_progress(self, text: str) -> None:
        self._log(Line(self.redact(text)), "")

    def close(self) -> None:
        """Ignore all later events, since the status file may be another run's by then."""
        with self._lock:
            self._closed = True

    @contextlib.contextmanager
    def concluding(self, event: events.StateReached) -> Iterator[None]:
        """Publish the state after the block, so that whoever sees it finds the result files."""
        with self._lock:
            self._record(event)
            try:
                yield
            finally:
                self._publish()

    def write_result(self, marker: Record) -> None:
        now, status = self._host.clock.now(), self.status
        seconds = now - (now if self._run_started is None else self._run_started)
        self._guest_event("AKS.CSE.aks-node-agent", status.headline, seconds, not status.exit_code)
        output = "\n".join(self._recent)
        write_result(self._host, status, output, seconds, marker, self.boot_times)

    def is_news(self, event: events.RunEvent) -> bool:
        """Return False if the status already says it, as for most events of a health check."""
        status = self.status
        match self.redacted(event):
            case events.Warned(text):
                return text not in status.warnings
            case events.GpusSeen(gpus):
                return gpus != status.gpus
            case events.LayoutInForce(layout, source):
                return (layout, source) != (status.mig_layout, status.mig_layout_source)
            case events.StateReached(state, _, error, hint):
                said = status.state, status.error, status.hint, status.activity
                return (state, error, hint, "") != said
        return True

    def redacted(self, item: T) -> T:
        """Return an event or a problem with its secrets hidden."""
        values = {n: self.redact(v) if isinstance(v, str) else v for n, v in vars(item).items()}
        if isinstance(item, events.StateReached):
            values["problems"] = tuple(map(self.redacted, item.problems))
        return type(item)(**values)

    def _record(self, event: events.RunEvent) -> None:
        event = self.redacted(event)
        if isinstance(event, events.RunStarted):
            self._run_started = self._host.clock.now()
        before = self.status.running_phase
        self.status = fold(self.status, event, self._host.clock.now())
        phase = self.status.running_phase or before
        name = phase.name if phase else ""
        if line := line_for(event, name):
            self._log(line, name)
        match event:
            case events.FailureOutput(key, text):
                # Not in the journal, where it would bury the run, nor in files that anyone reads.
                output = textwrap.indent(text, "    ")
                self._append_to_log(Line(f"{name}: the output of {key}:\n{output}"))
            case events.PhaseFinished(_, state, detail, seconds):
                task = f"AKS.CSE.aks-node-agent.{name}"
                self._guest_event(task, f"{state}: {detail}", seconds, state != "failed")
            case events.StateReached("failed" | "degraded") if line:
                # Azure's boot diagnostics show the serial console, with no need for SSH.
                if self._host.files.exists(CONSOLE):
                    with self._tolerating("the console"):
                        self._host.files.append(CONSOLE, f"aks-node-agent: {line.text}\n")

    def _log(self, line: Line, phase: str) -> None:
        getattr(self._journal, line.level)(line.text, phase=phase, **line.fields)
        if line.level == "debug":
            return
        if self._watcher:
            self._watcher(line)
        # Only a run writes here: an image builder's boots must leave nothing behind.
        if self._run_started is not None:
            self._recent.append(line.text)
            self._append_to_log(line)

    def _append_to_log(self, line: Line) -> None:
        stamp = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
        with self._tolerating(PROVISION_LOG.name):
            self._host.files.append(PROVISION_LOG.name, f"{stamp} {line.level} {line.text}\n")

    def _guest_event(self, task: str, message: str, seconds: float, ok: bool) -> None:
        with self._tolerating("a guest-agent event"):
            write_guest_event(self._host, task, message, seconds, ok=ok)

    def _publish(self) -> None:
        self.unpublished = True
        with self._tolerating("the status file"):
            write_status(self._host, self.status)
            self.unpublished = False

    @contextlib.contextmanager
    def _tolerating(self, what: str) -> Iterator[None]:
        """Ignore a failed write, since a full disk must not stop the report of a full disk."""
        try:
            yield
        except OSError as error:
            self._journal.debug(f"could not write {what}: {error.strerror}")
