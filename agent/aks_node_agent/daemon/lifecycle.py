"""The daemon's main thread. It sleeps until the status, a caller or a GPU gives it work."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path

from aks_node_agent.config.failure import Failure
from aks_node_agent.daemon import memory
from aks_node_agent.daemon.bus import BusService
from aks_node_agent.daemon.mirror import follow_status
from aks_node_agent.daemon.notify import feed_watchdog, feeding, notify, watchdog_interval
from aks_node_agent.daemon.termination import exit_on_sigterm
from aks_node_agent.engine.events import StateReached
from aks_node_agent.host.clock import Flag
from aks_node_agent.host.locks import locked
from aks_node_agent.host.machine import Host
from aks_node_agent.host.udev import watch_gpu_driver
from aks_node_agent.payload.sources import WATCHED_PATHS
from aks_node_agent.report.journal import journal_logger
from aks_node_agent.report.reporter import Reporter
from aks_node_agent.report.status import Status, doorbell_path, read_status, write_status
from aks_node_agent.run import reboot
from aks_node_agent.run.conclusion import explained
from aks_node_agent.run.provisioning import exclusively, provision
from aks_node_agent.run.rebuild import rebuild
from aks_node_agent.run.request import Request
from aks_node_agent.run.resume import resume

_FILE_POLL = 0.25
_IMDS_POLL = 3
_FIRST_RETRY = 5
_LONGEST_RETRY = 300


class Daemon:
    def __init__(self, host: Host) -> None:
        self._host = feeding(host)
        self._log = journal_logger(host, stderr_otherwise=True)
        self._wake = Flag()
        self._bus = BusService(Status("provisioning"), self._submit, self._log.info)
        self._job_numbers = count(1)
        self._job: tuple[int, Request] | None = None
        self._driver_reloaded = False
        self._rebooting = False
        self._retries = 0
        self._due = math.inf
        self._payload_files: object = None

    def serve(self) -> None:
        exit_on_sigterm()
        restarted = Path(doorbell_path(self._host)).exists()
        follow_status(self._host, self._status_changed)
        self._show_starting(restarted)
        notify("READY=1")
        self._bus.start()
        watch_gpu_driver(self._driver_changed)
        while True:
            self._wake.clear()
            self._work()
            feed_watchdog()
            self._wake.wait(self._pause())

    def _show_starting(self, restarted: bool) -> None:
        """Before systemd hears of us, so that a `wait` right after the start sees no old result."""
        with contextlib.suppress(Failure, OSError), locked(self._host, "run", wait=0):
            old = read_status(self._host) or Status()
            kept = Status(
                source=old.source, warnings=old.warnings, phases=old.phases, gpus=old.gpus
            )
            # A shim can be done before this boot's first start. That was the run.
            stands = not restarted and old.state in ("failed", "reboot-pending")
            write_status(self._host, old if stands else replace(kept, state="provisioning"))
        self._bus.show(self._status())

    def _work(self) -> None:
        if self._job:
            self._apply(*self._job)
        if self._driver_reloaded:
            self._driver_reloaded = False
            self._refill()
        if self._has_unfinished_business(self._status()):
            # While another process runs, this waits; if that one was killed, it takes over.
            with self._reporting() as reporter:
                if self._has_unfinished_business(self._status()):
                    self._continue(reporter)

    def _has_unfinished_business(self, status: Status) -> bool:
        if status.state == "reboot-pending":
            return not (status.exit_code or self._rebooting)
        if status.state == "provisioning":
            return True
        if status.state == "waiting-for-payload":
            return self._now() >= self._due or self._payload_files != self._stat_payload_files()
        if not status.will_retry:
            self._retries, self._due = 0, math.inf
        elif self._due == math.inf:
            self._due = self._now() + min(_FIRST_RETRY * 2**self._retries, _LONGEST_RETRY)
        return self._now() >= self._due

    def _continue(self, reporter: Reporter) -> None:
        self._due = math.inf
        if reporter.status.state == "reboot-pending":
            reboot.reboot(reporter.host)
            self._rebooting = True
            return
        self._retries += reporter.status.will_retry
        self._payload_files = self._stat_payload_files()
        resume(reporter)
        if reporter.status.state == "waiting-for-payload":
            self._due = self._now() + _IMDS_POLL
        else:
            memory.give_back()
        self._wake.set()

    def _apply(self, job: int, request: Request) -> None:
        try:
            with exclusively(self._host) as reporter, explained():
                outcome = provision(reporter, request)
        except Failure as failure:
            outcome = StateReached.because("failed", failure)
            self._log.warning(f"Apply refused: {failure.cause}", exit_code=outcome.exit_code)
        memory.give_back()
        self._job = None
        self._bus.show(self._status())
        self._bus.apply_finished(job, outcome.exit_code, outcome.error)

    def _refill(self) -> None:
        with self._reporting() as reporter:
            if reporter.status.state in ("ready", "degraded"):
                with contextlib.suppress(Failure):  # the audit that follows reports it
                    rebuild(reporter.host, only_empty=True)
                resume(reporter)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[Reporter]:
        with exclusively(self._host, wait=math.inf) as reporter:
            try:
                with explained():
                    yield reporter
            except Failure as failure:
                reporter.emit(StateReached.because("failed", failure))
            # The status file decides what the daemon does next, so it waits for a full /run.
            while reporter.unpublished:
                self._host.sleep(_FIRST_RETRY)
                reporter.publish()

    def _pause(self) -> float | None:
        waiting = self._status().state == "waiting-for-payload"
        pause = min(
            self._due - self._now(),
            _FILE_POLL if waiting else math.inf,
            watchdog_interval() or math.inf,
        )
        return None if pause == math.inf else max(pause, 0)

    def _stat_payload_files(self) -> object:
        return [self._host.files.stamp(path) for path in WATCHED_PATHS]

    def _status(self) -> Status:
        return read_status(self._host) or Status("provisioning")

    def _now(self) -> float:
        return self._host.clock.now()

    # The rest is called on other threads.

    def _submit(self, request: Request) -> int | None:
        if self._job:
            return None
        job = next(self._job_numbers)
        self._job = job, request
        self._wake.set()
        return job

    def _status_changed(self, status: Status) -> None:
        notify("WATCHDOG=1\nSTATUS=" + " ".join(status.headline.split()))
        self._bus.show(status)
        self._wake.set()

    def _driver_changed(self) -> None:
        self._driver_reloaded = True
        self._wake.set()
