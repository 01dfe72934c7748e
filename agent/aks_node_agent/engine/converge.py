"""The engine, which compares each step with the machine, applies it and reads it back.

Steps run in their order, except that one with `needed_by` may be deferred until it is needed.
"""

import contextlib
import errno
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from aks_node_agent.config.failure import ExitCode, Failure, NeedsForce
from aks_node_agent.engine.events import (
    FailureOutput,
    Listener,
    PhaseFinished,
    PhaseStarted,
    PhaseState,
    Progress,
    StepFinished,
    Warned,
)
from aks_node_agent.engine.ledger import Ledger, LedgerWriter
from aks_node_agent.engine.prefetch import Prefetcher
from aks_node_agent.engine.retry import Retry
from aks_node_agent.engine.step import Change, Claim, OnFailure, PhasePlan, Step
from aks_node_agent.engine.unit_batch import Tried, UnitBatch, not_enabled
from aks_node_agent.engine.units import Unit
from aks_node_agent.host.machine import Host

_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)

Undo = Callable[[Claim], Step]
_Turn = tuple[Step, str]
"""A step, and the phase that owns it."""


class Engine:
    """The engine for one run. `undo` returns the step that removes what a claim describes.

    The steps whose keys are in `ungated` could not be previewed, so they may not disrupt a pod.
    """

    def __init__(
        self,
        host: Host,
        emit: Listener,
        undo: Undo,
        ungated: Collection[str] = (),
        *,
        first_provisioning: bool = False,
    ) -> None:
        self.host = replace(
            host, progress=lambda text: emit(Progress(text)), warn=lambda text: emit(Warned(text))
        )
        self.degradations: list[Failure] = []
        self.prefetcher = Prefetcher()
        self._emit = emit
        self._undo = undo
        self._ungated = ungated
        self._first_provisioning = first_provisioning
        self._ledger = Ledger.load(self.host)
        self._writer = LedgerWriter(self.host, self._ledger)
        self._deferred: list[_Turn] = []
        self._batched: list[Unit] = []
        """The units whose enablement has yet to be read from the disk."""
        self._changed = 0

    def close(self) -> None:
        """Stop prefetching. After this, nothing that the engine started reports or writes."""
        self.prefetcher.close()

    def converge(self, phase: str, build_plan: Callable[[], PhasePlan]) -> None:
        self._emit(PhaseStarted(phase))
        started = self.host.clock.now()

        def finish(state: PhaseState, detail: str) -> None:
            self._emit(PhaseFinished(phase, state, detail, self.host.clock.now() - started))

        try:
            plan = build_plan()
            for text in plan.warnings:
                self.host.warn(text)
            self._changed = 0
            self._converge_all(self._take_deferred(phase))
            for key, step in self._leftovers(plan):
                self.converge_step(step)
                self._ledger.owned.pop(key)
            self._converge_steps(plan)
        except Failure as failure:
            finish("failed", failure.cause)
            raise
        changed = self._changed
        count = {0: "nothing to change", 1: "1 change"}.get(changed, f"{changed} changes")
        finish("skipped" if plan.skipped else "done", plan.detail or count)

    def converge_step(self, step: Step, owner: str = "") -> None:
        """Apply the step, after its prerequisites and with its retries."""
        for earlier in step.prerequisites:
            self.converge_step(earlier)
        self._complete(step, owner, self.host.clock.now())

    def catch_up(self) -> None:
        """Do every deferred step, and read back the enablement of every batched unit."""
        deferred, self._deferred = self._deferred, []
        self._converge_all(deferred)
        batched, self._batched = self._batched, []
        for step in not_enabled(self.host, batched):
            self.converge_step(step)

    def commit(self) -> None:
        """Clear the pending refreshes and save the ledger. Call once every phase has converged."""
        self.catch_up()
        if self._ledger.changes:
            self.host.files.flush()
        self._ledger.clear_pending()
        self._writer.save()

    def save_pending(self) -> None:
        """Save the ledger with its pending refreshes. It replaces `commit` after a partial run."""
        self.catch_up()
        self.host.files.flush()
        self._writer.save()

    def preview(self, plan: PhasePlan) -> Iterator[tuple[Step, Change | Failure]]:
        """Yield the changes that `converge` would make. Do not converge with this engine later."""
        steps = (each for step in plan.steps for each in (*step.prerequisites, step))
        for step in (*(step for _, step in self._leftovers(plan)), *steps):
            if not step.previewed:
                continue
            try:
                with _attributed_to(step):
                    change = self._compare(step)
            except Failure as failure:
                yield step, failure
                continue
            self._ledger.mark_refreshed(step)
            if change:
                self._ledger.note_change(step)
                yield step, change

    def _converge_steps(self, plan: PhasePlan) -> None:
        # Only here: after a failure, a file that was noted in vain could cost a needless restart.
        new_files = filter(self._creates_file, plan.steps) if self._first_provisioning else ()
        with self._writer.expecting(plan.phase, new_files):
            for step in plan.steps:
                if step.needs_all:
                    self.catch_up()
                if self._can_wait(step):
                    self._deferred.append((step, plan.phase))
                else:
                    self._converge_all([*self._take_deferred(step.key), (step, plan.phase)])

    def _creates_file(self, step: Step) -> bool:
        with contextlib.suppress(Failure, OSError):  # The step reports that in its turn.
            return step.creates_file(self.host)
        return False

    def _can_wait(self, step: Step) -> bool:
        if not step.needed_by:
            return False
        return _is_batched(step) or (self._first_provisioning and self.prefetcher.is_at_work(step))

    def _take_deferred(self, needer: str) -> list[_Turn]:
        due = [turn for turn in self._deferred if turn[0].needed_by == needer]
        self._deferred = [turn for turn in self._deferred if turn[0].needed_by != needer]
        return due

    def _converge_all(self, turns: Sequence[_Turn]) -> None:
        """Converge the steps in their order, and each row of units together."""
        for batched, row in groupby(turns, lambda turn: _is_batched(turn[0])):
            if batched:
                self._converge_units({it: owner for it, owner in row if isinstance(it, Unit)})
            else:
                for step, owner in row:
                    self.converge_step(step, owner)

    def _converge_units(self, owners: dict[Unit, str]) -> None:
        for earlier in dict.fromkeys(it for step in owners for it in step.prerequisites):
            self.converge_step(earlier)
        started = self.host.clock.now()
        pending = [step.key for step in owners if self._is_pending(step)]
        batch = UnitBatch(self.host, list(owners), pending)
        if changes := batch.changes:
            for step in changes:
                self._ledger.own(owners[step], step)
            with _attributed_to(next(iter(changes))):
                self._writer.save_before(*changes)
            for summary in changes.values():
                self._emit(Progress(summary))
        tried = batch.apply()
        done = [step for step in owners if step in tried and not tried[step].failure]
        self._batched += done
        # These first, so that another's failure does not keep them out of the report.
        for step in (*done, *(step for step in owners if step not in done)):
            self._complete(step, owners[step], started, tried.get(step))
            if step not in done:
                started = self.host.clock.now()

    def _complete(self, step: Step, owner: str, started: float, tried: Tried | None = None) -> None:
        """Try the step until it is done, and report it. A batch may have made the first try."""
        made = [tried.summary] if tried and tried.summary else []
        failures: list[Failure] = []

        def attempt() -> None:
            try:
                if tried and not failures:
                    self._adopt(step, owner, tried)
                else:
                    self._attempt(step, owner, made, again=bool(failures))
            except Failure as failure:
                failures.append(failure)
                raise

        try:
            if not (self.prefetcher.wait_for(step) and step.done_by_prefetch):
                self._retry_for(step).call(self.host, attempt)
        except Failure as failure:
            if step.on_failure is OnFailure.FAIL:
                raise
            self.host.warn(failure.cause)
            if step.on_failure is OnFailure.DEGRADE:
                self.degradations.append(failure)
        finally:
            # The first try has the original error, and the last has the one that is reported.
            for text in dict.fromkeys(map(_output_behind, failures[:1] + failures[-1:])):
                if text:
                    self._emit(FailureOutput(step.key, text))
            seconds = self.host.clock.now() - started
            self._emit(StepFinished(step.key, made[0] if made else "", seconds))
        self._changed += bool(made)

    def _adopt(self, step: Step, owner: str, tried: Tried) -> None:
        with _attributed_to(step):
            if tried.failure:
                raise tried.failure()
        self._ledger.own(owner, step)
        if self._ledger.pending_triggers(step):
            self._ledger.mark_refreshed(step)

    def _retry_for(self, step: Step) -> Retry:
        if self._first_provisioning and step.first_retry and step.on_failure is OnFailure.FAIL:
            return step.first_retry
        return step.retry

    def _attempt(self, step: Step, owner: str, made: list[str], *, again: bool) -> None:
        with _attributed_to(step):
            change = self._compare(step)
            if change and change.blocker:
                raise change.blocker
            if change and change.disruption and step.key in self._ungated:
                raise NeedsForce([change.disruption])
            if owner:
                self._ledger.own(owner, step)
            if change:
                # Saved first, so that a kill loses neither the ownership nor a triggered restart.
                self._writer.save_before(step)
                if not again:  # or it would replace the last failure's cause in the status
                    self._emit(Progress(change.summary, change.instant))
                change.apply()
                made.append(change.summary)
                if left := step.diff(self.host):
                    cause = f"{change.summary}: no effect, it still needs: {left.summary}"
                    raise change.explain() or Failure(cause, transient=True)
            if self._ledger.pending_triggers(step):
                self._ledger.mark_refreshed(step)

    def _compare(self, step: Step) -> Change | None:
        return step.refresh(self.host) if self._is_pending(step) else step.diff(self.host)

    def _is_pending(self, step: Step) -> bool:
        changed = self._ledger.pending_triggers(step)
        return bool(changed) and step.needs_refresh(self.host, changed)

    def _leftovers(self, plan: PhasePlan) -> list[tuple[str, Step]]:
        """Return undo steps for what this phase owns and no longer wants, the latest first."""
        wanted = {step.key for step in plan.steps}
        return [
            (key, self._undo(owned.claim))
            for key, owned in reversed(self._ledger.owned.items())
            if owned.phase == plan.phase and key not in wanted and not owned.permanent
        ]


def _is_batched(step: Step) -> bool:
    return isinstance(step, Unit) and step.batched


def _output_behind(error: BaseException | None) -> str:
    """Return the output of the failure, or of the one that it was raised from."""
    if not isinstance(error, Failure):
        return ""
    return error.output or _output_behind(error.__cause__)


@contextlib.contextmanager
def _attributed_to(step: Step) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        failure.code = failure.code or step.code
        raise
    except OSError as error:
        # A full or read-only disk may be freed, so the daemon should try again.
        code = ExitCode.FILE_WRITE if error.errno in _DISK_FAULTS else step.code
        raise Failure(f"{step.key}: {error.strerror or error}", code, transient=True) from error
