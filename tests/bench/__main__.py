import json
import os
import platform
import re
from pathlib import Path

import click

from tests.bench import (
    commands,
    converged,
    downloads,
    health,
    label,
    mig,
    node,
    provision,
    scaling,
    worst_inputs,
)
from tests.bench.figures import table
from tests.rig.display import tidy_exit
from tests.rig.rig import open_rig
from tests.rig.support import CHECKOUT, run, say

VM_ROWS = {"node": node.without_gpus, "gpu-node": node.with_gpus}
LOCAL_ROWS = {
    "provision": provision.instant,
    "provision-waits": provision.with_waits,
    "mig": mig.concurrent,
    "mig-serialised": mig.serialised,
    "mig-change": mig.change,
    "label": label.to_success,
    "forks": converged.first_run,
    "converged": converged.later_runs,
    "health": health.cost,
    "commands": commands.start_up,
    "downloads": downloads.side_by_side,
    "large-payload": scaling.payload,
    "worst-inputs": worst_inputs.read_or_refuse,
    "many-gpus": scaling.gpus,
}
ROWS = VM_ROWS | LOCAL_ROWS


@click.command(
    epilog=f"Rows that boot a VM: {', '.join(VM_ROWS)}. Others: {', '.join(LOCAL_ROWS)}."
)
@click.argument("rows", nargs=-1, type=click.Choice(list(ROWS)), metavar="[ROW]...")
@click.option("--no-vm", is_flag=True, help="Leave out the rows that boot a VM.")
@click.option("--rounds", type=click.IntRange(1), help="In place of each row's own number.")
@click.option("--json", "as_json", is_flag=True, help="Print every sample, as JSON.")
def bench(rows, no_vm, rounds, as_json):
    """Measure these rows, or all of them. Work and floor take turns."""
    rows = [row for row in rows or ROWS if not (no_vm and row in VM_ROWS)]
    conditions, figures = _conditions(), []
    options = {"rounds": rounds} if rounds else {}
    with tidy_exit():
        if in_vm := [row for row in rows if row in VM_ROWS]:
            run(CHECKOUT / "scripts/setup", "--vm")
            with open_rig() as rig:
                figures += _measure(in_vm, rig=rig, **options)
        figures += _measure([row for row in rows if row in LOCAL_ROWS], **options)
    if as_json:
        listed = [{"row": row, **figure.as_json()} for row, figure in figures]
        click.echo(json.dumps({**conditions, "figures": listed}, indent=2))
    else:
        click.echo(
            "{cpus} x {cpu}, Python {python}, load average {load:.1f} at the start.\n".format(
                **conditions
            )
        )
        click.echo(table(figures))


def _measure(rows, **options):
    for row in rows:
        say(f"Measuring {row} ...")
        for figure in ROWS[row](**options):
            yield row, figure


def _conditions():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpus": os.cpu_count(),
        "cpu": model[1] if model else platform.machine(),
        "python": platform.python_version(),
        "load": os.getloadavg()[0],
    }


bench(prog_name="scripts/bench")
