"""`mig selftest`, and its report as text."""

import contextlib
import signal
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import click

from aks_node_agent.cli import INTERRUPTED
from aks_node_agent.cli.output import (
    json_result_option,
    show,
    show_failure,
    show_json,
    show_progress,
    show_warning,
)
from aks_node_agent.gpu.selftest.report import pci_id
from aks_node_agent.host.cancellation import Cancellation, Cancelled
from aks_node_agent.host.machine import Host
from aks_node_agent.mig.model import describe_contents, group_by_text, name_gpus

if TYPE_CHECKING:
    from aks_node_agent.gpu.selftest.report import Report, Timing

_CHECK_FAILED = 1
_COLOURS = {"ok": "green", "failed": "red"}


@click.command(
    epilog="""\b
Examples:
  aks-node-agent mig selftest
  aks-node-agent mig selftest --force --json > selftest.json""",
)
@click.option(
    "--force",
    is_flag=True,
    help="Also create every profile and full layout, and then restore the GPUs."
    " The GPUs must be idle.",
)
@json_result_option
@click.pass_obj
def selftest(host: Host, force: bool, as_json: bool) -> int:
    """Compare the driver with what the agent assumes, and print a report.

    Without --force the test changes nothing. The exit code is 1 if a check fails.
    """
    from aks_node_agent.gpu.selftest import run

    with _cancelled_by_signals() as cancellation:
        host = replace(host, cancellation=cancellation, progress=show_progress, warn=show_warning)
        report = run.with_changes(host) if force else run.read_only(host)
    if as_json:
        show_json(report.as_json())
    else:
        _show_report(report)
    if report.failure:
        show_failure(report.failure)
        return report.failure.exit_code
    if report.interrupted:
        return INTERRUPTED
    return 0 if report.passed else _CHECK_FAILED


@contextlib.contextmanager
def _cancelled_by_signals() -> Iterator[Cancellation]:
    """Turn Ctrl-C, SIGTERM and a lost terminal into a cancellation, which spares the restore."""
    cancellation = Cancellation()
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):  # nohup
                previous = signal.signal(number, lambda *_: cancellation.cancel())
                stack.callback(signal.signal, number, previous)
        try:
            yield cancellation
        except Cancelled:
            raise click.Abort from None


def _show_report(report: "Report") -> None:
    show(", ".join(f"{name} {version or 'unknown'}" for name, version in report.versions.items()))
    cards = {
        index: f"{gpu.name} ({pci_id(gpu)}), {describe_contents(gpu)}"
        for index, gpu in report.gpus.items()
    }
    for gpus, card in group_by_text(cards).items():
        show(f"{gpus}: {card}")
    show()
    _show_checks(report)
    for timing in report.timings:
        _show_timing(timing)
    counts = Counter(check.verdict for check in report.checks)
    totals = ", ".join(f"{counts[verdict]} {verdict}" for verdict in ("ok", "failed", "skipped"))
    show(f"\nChecks: {totals}")
    if report.interrupted:
        show("The test was interrupted.")
    if report.failure:
        show(f"The test did not finish: {report.failure.cause}")


def _show_checks(report: "Report") -> None:
    """Show each result once, for all the GPUs that share it."""
    indices = defaultdict(list)
    for check in report.checks:
        indices[check.name, check.verdict, check.details].append(check.gpu)
    names = [check.name for check in report.checks]
    for name, verdict, details in sorted(indices, key=lambda result: names.index(result[0])):
        gpus = name_gpus(indices[name, verdict, details])
        for detail in details:
            show(f"{verdict:<8} {name:<11} {gpus}: {detail}", colour=_COLOURS.get(verdict))


def _show_timing(timing: "Timing") -> None:
    how = "concurrently" if timing.concurrent else "one call at a time"
    show(f"\n{name_gpus(timing.gpus)}, {how}: {timing.seconds:.3f} s")
    for each in timing.calls:
        show(
            f"  {each.call:<25}{each.count:>4} x  median {each.median_seconds:.3f} s,"
            f" longest {each.longest_seconds:.3f} s"
        )
