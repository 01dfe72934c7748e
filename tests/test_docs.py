"""The manual agrees with the product."""

import re
import shlex
from dataclasses import fields
from pathlib import Path

import click
import pytest

from aks_node_agent.cli import agent, invoke
from aks_node_agent.cli.apply import CHANGES_FOUND
from aks_node_agent.cli.diagnose import CHECK_FAILED
from aks_node_agent.config.failure import ExitCode
from aks_node_agent.config.settings import Settings
from aks_node_agent.diagnosis import doctor, image

CHECKOUT = Path(__file__).parent.parent
README = CHECKOUT / "README.md"
PAGES = sorted(CHECKOUT.glob("docs/**/*.md"))


def test_the_quick_try_works_as_shown(tmp_path, monkeypatch, capsys):
    section = README.read_text().split("## Try it with no VM")[1]
    commands, drawing = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)[:2]
    monkeypatch.chdir(CHECKOUT)
    for line in commands.replace("/tmp/", f"{tmp_path}/").splitlines()[1:]:
        capsys.readouterr()
        assert invoke(shlex.split(line)[1:]) == 0
    assert capsys.readouterr().out == drawing


def test_the_first_payload_is_the_example_that_the_vm_runs():
    shown = re.search(r"```yaml\n(.*?)```", (CHECKOUT / "docs/payload.md").read_text(), re.DOTALL)
    example = (CHECKOUT / "examples/minimal.yaml").read_text()
    assert all(part in example for part in shown[1].split("..."))


def test_the_refusal_of_a_layout_reads_as_shown(capsys):
    page = (CHECKOUT / "docs/mig.md").read_text()
    command, shown = re.search(r"\$ aks-node-agent (.*)\n([^`]*)```", page).groups()
    assert invoke(shlex.split(command)) == 180
    assert capsys.readouterr().err == shown


def test_every_command_line_is_one_that_the_agent_takes():
    text = "".join(page.read_text() for page in (README, *PAGES))
    lines = re.findall(
        r'(?:^|`|[$#] |sudo )aks-node-agent ([a-z][^`"#|>;&\n]*)', text, re.MULTILINE
    )
    assert len(lines) > 10
    for line in lines:
        command, words = agent, shlex.split(line)
        while isinstance(command, click.Group):
            command = command.get_command(None, words.pop(0))
        assert command, line
        command.make_context(line, words)


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors_in(target), f"{name}#{anchor}"


def anchors_in(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text().lower())
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    links = [f"({page.relative_to(CHECKOUT)})" for page in PAGES]
    assert [link for link in links if link not in README.read_text()] == []


def test_every_setting_is_described():
    table = (CHECKOUT / "docs/commands.md").read_text().split("## Settings")[1]
    assert re.findall(r"^\| `(\w+)`", table, re.MULTILINE) == [it.name for it in fields(Settings)]


def first_column(heading):
    manual = (CHECKOUT / "docs/operations.md").read_text()
    section = manual.partition(f"# {heading}\n")[2].partition("\n#")[0]
    return re.findall(r"(?m)^\| `?(.+?)`? \|", section)[1:]


def test_every_exit_code_is_explained_once_and_in_order():
    listed = [int(code) for cell in first_column("Exit codes") for code in cell.split(",")]
    assert listed == sorted([*ExitCode, CHECK_FAILED, CHANGES_FOUND])


def test_every_check_is_explained():
    assert first_column("doctor") == list(doctor.CHECKS)
    assert first_column("An image") == list(image.CHECKS)
