"""Captured, baked and sealed images."""

import json
import os
from dataclasses import replace

import pytest

from aks_node_agent.cli import invoke
from aks_node_agent.report.history import run_records
from aks_node_agent.report.verdict import BASE_COMPLETE, COMPLETE, RESULT
from tests.run.handover.calls import (
    LAUNCHER,
    START_SCRIPT,
    THEIR_RESULT,
    become_another_vm,
    runs,
)
from tests.support.machine import InstantClock
from tests.support.payloads import COMMAND_FILE, CONFIG_FILE, TOKEN, cse_command


def test_the_old_vms_verdict_and_payload_are_not_taken(agent, variables):
    agent.machine.put(COMMAND_FILE, cse_command(variables))
    agent.start()
    become_another_vm(agent)
    agent.deliver()

    class ImpatientClock(InstantClock):
        def sleep(self, seconds):
            raise TimeoutError

    with pytest.raises(TimeoutError):
        invoke(["provision-wait"], replace(agent.machine.host, clock=ImpatientClock()))
    assert agent.run(*LAUNCHER).code == 0
    assert (runs(agent), agent.status.source) == (2, CONFIG_FILE)
    assert not agent.files.exists(COMMAND_FILE)
    assert len(agent.machine.ran("openssl", "req")) == 2


def test_a_bake_runs_once_and_the_second_stage_gets_its_own_verdict(agent, export):
    agent.deliver({"pre_provision_only": True})
    assert [agent.run(*LAUNCHER).code, agent.run(*LAUNCHER).code, runs(agent)] == [0, 0, 1]
    assert not agent.files.exists(COMPLETE)
    export(NVIDIA_MIG_PROFILE_LAYOUT="MIG9g")
    assert agent.run(*START_SCRIPT).json["ExitCode"] == "240"
    assert agent.files.exists(COMPLETE)


def test_the_payload_of_agentbakers_own_bake_is_passed_over(agent, export):
    agent.deliver({"pre_provision_only": True})
    os.utime(agent.files.path(CONFIG_FILE), (1, 1))
    agent.machine.put(BASE_COMPLETE)
    agent.machine.put(RESULT, THEIR_RESULT)
    assert agent.start().state == "waiting-for-payload"
    export()
    assert agent.run(*START_SCRIPT).json["Output"] != "theirs"
    assert agent.api.nodes


def test_reset_refuses_a_live_node(agent):
    agent.apply()
    before = agent.tree(but=())
    assert agent.run("reset").code == 185
    assert agent.tree(but=()) == before


def test_reset_leaves_no_secret_and_no_verdict(agent):
    proxy = {"http_proxy": "http://me:proxy-secret@127.0.0.1:1", "no_proxy_entries": ["*"]}
    payload = agent.joinable.payload({"http_proxy_config": proxy})
    custom_data = "/var/lib/waagent/CustomData"
    agent.machine.put(custom_data, json.dumps(payload))
    agent.machine.put(CONFIG_FILE, json.dumps(payload))
    daemon = agent.machine.install_unit("aks-node-agent.service", active="active")
    assert agent.start().state == "ready"

    ran = agent.run("reset", "--force", "--json")
    assert (ran.code, custom_data in ran.err) == (0, True)
    assert {CONFIG_FILE, COMPLETE, RESULT} <= set(ran.json["cleared"])
    secrets = (TOKEN, "proxy-secret", "PRIVATE KEY")
    holders = [p for p in agent.tree(but=()) if any(map(agent.files.text(p).count, secrets))]
    assert holders == [custom_data]
    kubelet = agent.machine.units["kubelet.service"]
    assert (daemon.active, kubelet.active) == ("inactive", "inactive")
    assert (kubelet.enablement, run_records(agent.machine.host)) == ("disabled", [])

    os.utime(agent.files.path(custom_data), (1, 1))
    become_another_vm(agent)
    assert agent.start().state == "waiting-for-payload"
    agent.deliver()
    assert agent.retry().state == "ready"


def test_reset_on_a_builder_writes_nothing(agent):
    before = agent.tree()
    agent.start()
    assert agent.run("reset").code == 0
    assert agent.tree() == before
