"""Runs phase `os` on a fake machine."""

import pytest

from aks_node_agent.engine.events import Warned
from aks_node_agent.host.facts import Facts
from aks_node_agent.phases import os
from tests.support.machine import FakeMachine


def converge_os(machine, config, instance=None):
    """The summaries of the changes, with those that the last phase makes for this one."""
    facts = Facts(machine.host, instance)
    return machine.converge(*os.steps(config, facts), *os.after_kubelet(config, facts), phase="os")


def warnings_of(machine):
    return [event.text for event in machine.events if isinstance(event, Warned)]


@pytest.fixture
def azure_linux(tmp_path):
    return FakeMachine(tmp_path / "azurelinux", "azurelinux-3")
