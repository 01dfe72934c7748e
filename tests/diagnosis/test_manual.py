"""docs/operations.md names what the code has, no more and no less."""

import re
from pathlib import Path

from aks_node_agent.cli.doctor import CHECK_FAILED
from aks_node_agent.cli.plan import CHANGES_FOUND
from aks_node_agent.config.failure import ExitCode
from aks_node_agent.diagnosis import doctor, image

MANUAL = (Path(__file__).parents[2] / "docs/operations.md").read_text()


def first_column(heading):
    section = MANUAL.partition(f"# {heading}\n")[2].partition("\n#")[0]
    return re.findall(r"(?m)^\| `?(.+?)`? \|", section)[1:]


def test_every_exit_code_is_explained_once_and_in_order():
    listed = [int(code) for cell in first_column("Exit codes") for code in cell.split(",")]
    assert listed == sorted([*ExitCode, CHECK_FAILED, CHANGES_FOUND])


def test_every_check_is_explained():
    assert first_column("doctor") == list(doctor.CHECKS)
    assert first_column("An image") == list(image.CHECKS)
