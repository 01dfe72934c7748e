"""Work that a run shares or does ahead of its turn has to give the same result."""

import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from aks_node_agent.gpu.nvml.client import Nvml, NvmlPool
from aks_node_agent.gpu.nvml.errors import NvmlError
from aks_node_agent.host.facts import Facts
from aks_node_agent.phases.kubelet.serving import SERVING_KEY
from tests.rig.payloads import DEMO
from tests.support import aks_image
from tests.support.fakes.systemd import started_by
from tests.support.internet import API_SERVER_NAME
from tests.support.nvidia import plug_gpus

BOOTSTRAP = "secure-tls-bootstrap.service"
OUTBOUND = {"outbound_command": "curl https://mcr.microsoft.com/v2/"}


@pytest.fixture
def host(machine, nvml):
    nvml.init()
    with closing(NvmlPool()) as pool:
        yield replace(nvml.attach(machine.host), nvml_pool=pool)


def child_of_a_block(host):
    with Nvml(host) as nvml:
        nvml.identify()
    (pid,) = nvml.pids
    return pid


def test_one_nvml_child_serves_every_block_and_holds_no_gpu_in_between(host, nvml):
    pid = child_of_a_block(host)
    assert child_of_a_block(host) == pid
    calls = [call["call"] for call in nvml.calls(reads=True)]
    assert [call for call in calls if call in ("Init", "Shutdown")] == ["Init", "Shutdown"] * 2
    host.nvml_pool.close()
    assert not Path(f"/proc/{pid}").exists()


def test_a_fault_or_a_new_driver_gets_a_new_nvml_child(host, nvml):
    first = child_of_a_block(host)
    nvml.fault("Init", "version-mismatch", times=1)
    with Nvml(host) as failing, pytest.raises(NvmlError):
        failing.identify()
    second = child_of_a_block(host)
    host.nvml_pool.forget_library()
    assert len({first, second, child_of_a_block(host)}) == 3


def test_a_run_has_one_nvml_child_and_ends_it(agent, nvml, monkeypatch):
    pids, start = [], subprocess.Popen

    def noted(command, **options):
        process = start(command, **options)
        if command[0] == sys.executable:
            pids.append(process.pid)
        return process

    monkeypatch.setattr(subprocess, "Popen", noted)
    plug_gpus(agent.machine, nvml, count=1)
    assert agent.apply(DEMO).code == 0
    assert [Path(f"/proc/{pid}").exists() for pid in pids] == [False]


def test_an_outbound_check_that_passed_early_is_not_repeated(agent, internet):
    assert agent.apply(OUTBOUND).code == 0
    assert internet.downloads.requests == ["/v2/"]


def test_an_outbound_check_that_failed_early_gets_its_turn(agent, internet):
    del internet.routes["mcr.microsoft.com", 443]
    agent.joinable.hurry()
    assert agent.apply(OUTBOUND).code == 50


def test_the_serving_key_is_made_once_and_kept_in_one_place(agent):
    assert agent.apply().code == agent.apply().code == 0
    assert len(agent.machine.ran("openssl", "req")) == 1
    key = agent.files.read(SERVING_KEY)
    assert [path for path in agent.tree(but=()) if agent.files.read(path) == key] == [SERVING_KEY]


def test_a_first_run_reloads_systemd_once_and_that_after_kubelet_has_started(agent):
    agent.machine.install_unit("snapshot-update.timer", loaded={})
    assert agent.apply().code == 0
    calls = agent.machine.ran("systemctl")
    (reload,) = (at for at, argv in enumerate(calls) if argv[1] == "daemon-reload")
    assert ["kubelet.service"] in map(started_by, calls[:reload])
    assert not any(unit.shown_enablement for unit in agent.machine.units.values())


def test_the_units_of_an_aks_image_share_their_calls(agent):
    aks_image.add_aks_units(agent.machine)
    assert agent.apply(aks_image.PAYLOAD).code == 0
    calls = agent.machine.ran("systemctl")
    assert ["localdns.service", "containerd.service"] in map(started_by, calls)
    assert len(calls) <= 25
    for name in {*aks_image.UNITS} - {BOOTSTRAP}:
        unit = agent.machine.units[name]
        assert (unit.active, unit.enablement) == ("active", "enabled"), name


def test_localdns_keeps_its_exit_code_when_it_starts_with_containerd(agent):
    agent.machine.units["localdns.service"].fails_with = "port 53 is taken"
    agent.joinable.hurry()
    ran = agent.apply({"local_dns_profile": {"enable_local_dns": True}})
    assert ran.code == 216
    assert "localdns.service failed to start: port 53 is taken" in ran.err


@pytest.mark.parametrize("cluster_answers", [True, False])
def test_the_secure_bootstrap_starts_early_only_if_the_cluster_answers(
    agent, internet, cluster_answers
):
    aks_image.add_aks_units(agent.machine)
    if not cluster_answers:
        internet.refuse(API_SERVER_NAME)
        agent.joinable.hurry()
    assert agent.apply(aks_image.PAYLOAD).code == (0 if cluster_answers else 51)
    changes = [step["change"] for step in agent.status.phases[2].steps]
    assert (f"start {BOOTSTRAP}" in changes) == cluster_answers
    assert bool(agent.machine.units[BOOTSTRAP].started_with) == cluster_answers


def test_containerd_is_asked_for_its_version_once_for_each_binary(machine):
    for expected in (1, 1, 2):
        if expected == 2:
            machine.put("/usr/bin/containerd", "another build", 0o755)
        assert Facts(machine.host).containerd_major
        assert len(machine.ran("/usr/bin/containerd")) == expected
