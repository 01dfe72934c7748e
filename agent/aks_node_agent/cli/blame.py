from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from aks_node_agent.cli.output import json_option, show, show_json, show_warning
from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.host.machine import Host
from aks_node_agent.report.status import read_status

if TYPE_CHECKING:
    from aks_node_agent.diagnosis.spans import Span
    from aks_node_agent.report.timeline import Timeline

_WORTH_A_LINE = 0.1


@click.command(
    epilog="""\b
Examples:
  aks-node-agent blame
  aks-node-agent blame --svg timeline.svg"""
)
@click.option("--all", "every_step", is_flag=True, help="List the steps under 0.1 s too.")
@click.option("--latest", is_flag=True, help="Show the latest run, such as an `apply`.")
@click.option(
    "--svg",
    metavar="[FILE]",
    is_flag=False,
    flag_value="-",
    type=click.Path(allow_dash=True, dir_okay=False, readable=False),
    help="Draw the timeline, in FILE or on standard output.",
)
@json_option
@click.pass_obj
def command(host: Host, every_step: bool, latest: bool, svg: str | None, as_json: bool) -> None:
    """Show where the time went when this node was provisioned.

    Phases come in their order, and the steps of each with the slowest first.
    """
    from aks_node_agent.diagnosis.spans import boot_spans, ending, phase_spans

    if svg and as_json:
        raise click.UsageError("Give --svg or --json, not both.")
    timeline = _timeline(host, latest)
    if not (timeline and (phases := phase_spans(timeline))):
        cause = "no phase has run on this node yet"
        raise Failure(cause, ExitCode.UNIT_START, hint="See `aks-node-agent status`.")
    boot = boot_spans(timeline, phases[0].started)
    end, reached = ending(timeline, phases[-1])
    seconds = round(phases[-1].ended - phases[0].started, 3)
    if svg:
        from aks_node_agent.diagnosis.chart import draw_chart

        with click.open_file(svg, "w", encoding="utf-8") as file:
            file.write(draw_chart(boot, phases, end, reached))
            file.flush()
    elif as_json:
        spans = {"boot": [*map(asdict, boot)], "phases": [*map(asdict, phases)]}
        show_json({"state": timeline.status.state, "seconds": seconds, **spans})
    else:
        for span in (*boot, *phases):
            _show_span(span, 0 if every_step else _WORTH_A_LINE)
        show(f"\nThe phases took {seconds:.2f} s. Kernel start to {end}: {reached:.2f} s.")


def _timeline(host: Host, latest: bool) -> "Timeline | None":
    from aks_node_agent.report.timeline import Timeline, kept_timeline

    try:
        if not latest and (kept := kept_timeline(host)):
            return kept
    except PermissionError:
        show_warning("this is the latest run; only root can see the one that provisioned the node")
    status = read_status(host)
    return Timeline(status) if status else None


def _show_span(span: "Span", shortest: float) -> None:
    note = "" if span.state in ("", "done") else f" ({span.state})"
    colour = {"failed": "red", "done": "cyan"}.get(span.state)
    show(f"{span.seconds:8.2f} s  {span.name}{note}", colour=colour)
    steps = sorted(span.steps, key=lambda step: -step.seconds)
    listed = [step for step in steps if step.seconds >= shortest]
    for step in listed:
        show(f"{step.seconds:12.2f} s  {step.name}")
    if listed and (rest := steps[len(listed) :]):
        show(f"{sum(step.seconds for step in rest):12.2f} s  and {len(rest)} more")
