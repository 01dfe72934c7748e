"""The end of a run: the evidence of a failure, then the verdict, whatever has gone wrong."""

import contextlib
import traceback
from collections.abc import Iterator
from dataclasses import replace

from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.engine.events import StateReached
from aks_node_agent.report import verdict
from aks_node_agent.report.history import keep_run
from aks_node_agent.report.log_collector import collect_logs
from aks_node_agent.report.reporter import Reporter
from aks_node_agent.report.timeline import keep_timeline
from aks_node_agent.run import accepted
from aks_node_agent.run.bundle import leave_failure_bundle

# Of the time that is held back for the verdict.
_BUNDLE_SHARE = 1 / 8
_COLLECTOR_SHARE = 0.75


def conclude(
    reporter: Reporter, outcome: StateReached, marker: str, seconds: float, resumed: bool = False
) -> StateReached:
    """A run that `resumed` another answers for that one's changes too."""
    host = reporter.host
    same_verdict = verdict.recorded_exit_code(host) == 0 == outcome.exit_code
    with reporter.concluding(outcome):
        if outcome.state == "failed":
            # First, since the VM may be deleted at the verdict; and nothing may hold that back.
            with contextlib.suppress(Failure), explained():
                leave_failure_bundle(host.within(seconds * _BUNDLE_SHARE), reporter.status)
        if outcome.exit_code and not host.files.exists(marker):
            collect_logs(host, seconds * _COLLECTOR_SHARE)
        try:
            if resumed or reporter.changes or not (same_verdict and host.files.exists(marker)):
                reporter.write_verdict(marker)
                keep_run(host, reporter.status)
            if outcome.state in ("ready", "degraded"):
                keep_timeline(host, reporter.status)
                accepted.set_unfinished(host, False)
        except OSError as error:
            cause = outcome.error or f"cannot write {verdict.RESULT}: {error.strerror}"
            code = outcome.exit_code or ExitCode.FILE_WRITE
            outcome = StateReached("failed", code, cause, outcome.hint, transient=True)
            reporter.emit(outcome)
    return replace(outcome, error=reporter.status.error, hint=reporter.status.hint)


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Even a bug must end in a verdict, or the platform waits for its own timeout."""
    try:
        yield
    except Failure:
        raise
    except PermissionError as error:
        raise Failure(str(error), ExitCode.FILE_WRITE, hint="Run this as root.") from error
    except OSError as error:
        raise Failure(str(error), ExitCode.FILE_WRITE, transient=True) from error
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise Failure(
            f"internal error at {place.filename}:{place.lineno}: {type(error).__name__}: {error}",
            ExitCode.BAD_INPUT,
            hint="This is a bug in aks-node-agent; please report it.",
        ) from error
