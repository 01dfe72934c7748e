"""Being started in AgentBaker's place, and answering as it would."""

import json
import os
import threading
from dataclasses import replace

import pytest

from aks_node_agent.cli import invoke
from aks_node_agent.config.failure import Failure
from aks_node_agent.host.commands import Result
from aks_node_agent.host.locks import locked
from aks_node_agent.payload.dialects.variables import is_known
from aks_node_agent.report.history import run_records
from aks_node_agent.report.log_collector import COLLECTOR, LOG_LINK, OUTPUT
from aks_node_agent.report.reporter import PROVISION_LOG
from aks_node_agent.report.verdict import BASE_COMPLETE, COMPLETE, RESULT
from aks_node_agent.run import hotfixes
from aks_node_agent.run.switch import TAG
from tests.rig.imds import Imds
from tests.rig.servers import Server
from tests.support.agent import CONFIG_FILE, VM_ID_FILE
from tests.support.joinable import API_SERVER_NAME, KUBERNETES_VERSION, TOKEN
from tests.support.machine import InstantClock
from tests.support.payloads import COMMAND_FILE, cse_command

LAUNCHER = ("enter", "launcher", "--", "/the/launcher")
START_SCRIPT = ("enter", "start-script", "--", "/the/script")
BAD_LAYOUT = {"gpu_config": {"mig_profile_layout": ["MIG9g"]}}
THEIR_RESULT = '{ "ExitCode": "0", "Output": "theirs" }\n'


class BecameOriginal(BaseException):
    pass


@pytest.fixture(autouse=True)
def no_exec(monkeypatch):
    def execvpe(_program, argv, environment):
        raise BecameOriginal(argv, environment)

    monkeypatch.setattr(os, "execvpe", execvpe)
    monkeypatch.setattr("signal.signal", lambda *_: None)


@pytest.fixture
def variables(agent):
    return {
        "ADMINUSER": "azureuser",
        "KUBERNETES_VERSION": KUBERNETES_VERSION,
        "API_SERVER_NAME": API_SERVER_NAME,
        "KUBE_CA_CRT": agent.joinable.base64_of("ca.crt"),
        "TLS_BOOTSTRAP_TOKEN": TOKEN,
    }


@pytest.fixture
def export(variables, monkeypatch):
    def export(**changes):
        for name, value in (variables | changes).items():
            monkeypatch.setenv(name, value)

    return export


@pytest.fixture
def imds(agent):
    imds = Imds("Standard_D2s_v5")
    server = Server(imds.respond)
    configure(agent, imds_url=f"http://127.0.0.1:{server.port}")
    yield imds
    server.stop()


def configure(agent, **settings):
    host = agent.machine.host
    agent.machine.host = replace(host, settings=replace(host.settings, **settings))


def runs(agent):
    return agent.files.text(PROVISION_LOG).count("provisioning from")


def become_another_vm(agent):
    for path in agent.files.glob("/opt/**/*.*"):
        os.utime(agent.files.path(path), (1, 1))
    agent.machine.put(VM_ID_FILE, "second-vm\n")
    agent.reboot()


def test_the_launcher_provisions_once_and_then_changes_nothing(agent):
    agent.deliver()
    first = agent.run(*LAUNCHER)
    assert (first.code, first.out) == (0, agent.files.text(RESULT))
    assert agent.api.nodes
    agent.reboot()
    agent.deliver({"message_of_the_day": "SGk="})
    before = agent.tree(but=())
    again = agent.run(*LAUNCHER)
    assert (again.code, again.out) == (0, first.out)
    assert agent.tree(but=()) == before


@pytest.mark.parametrize(("command", "code"), [(LAUNCHER, 0), (["provision"], 1)])
def test_with_no_payload_there_is_no_verdict(agent, command, code):
    before = agent.tree()
    assert agent.run(*command).code == code
    assert agent.tree() == before


def test_a_boothooks_run_waits_for_the_accounts_that_cloud_init_makes(agent):
    def stage(finished):
        status = {"v1": {"init": {"finished": finished}}}
        agent.machine.put("/run/cloud-init/status.json", json.dumps(status))

    class BusyCloudInit(InstantClock):
        def sleep(self, seconds):
            super().sleep(seconds)
            if 5 < self.seconds < 6:
                agent.machine.put("/etc/shadow", "azureuser:!:1:7:90:7:30::\n")
                stage(finished=self.seconds)

    stage(finished=None)
    agent.deliver()
    agent.machine.host = replace(agent.machine.host, clock=BusyCloudInit())
    assert agent.run(*LAUNCHER).code == 0
    assert [argv[-1] for argv in agent.machine.ran("chage")] == ["azureuser"]


def test_the_command_file_wins(agent, variables):
    agent.machine.put(COMMAND_FILE, cse_command(variables))
    command, config = agent.files.path(COMMAND_FILE), agent.payload_file(BAD_LAYOUT)
    ran = agent.run("provision", f"--provision-config={config}", f"--nbc-cmd={command}")
    assert (ran.code, agent.status.source) == (0, str(command))


def test_the_start_script_reads_the_environment_and_passes_no_secret_on(agent, export):
    export()
    inherited = []
    agent.machine.units["containerd.service"].on_start = lambda: inherited.append({**os.environ})
    ran = agent.run(*START_SCRIPT)
    assert (ran.code, ran.json["ExitCode"], agent.status.state) == (0, "0", "ready")
    assert not any(map(is_known, inherited[0]))
    assert TOKEN not in f"{agent.machine.commands}{ran.out}{ran.err}"


@pytest.mark.parametrize(
    ("command", "code"),
    [(LAUNCHER, 1), (["provision"], 1), (START_SCRIPT, 240), (["provision", "--from-env"], 240)],
)
def test_a_bad_payload_ends_as_it_does_upstream(agent, export, command, code):
    agent.deliver(BAD_LAYOUT)
    export(NVIDIA_MIG_PROFILE_LAYOUT="MIG9g")
    ran = agent.run(*command)
    assert (ran.code, ran.json["ExitCode"]) == (code, "240")
    assert "MIG9g" in ran.json["Error"]
    waited = agent.run("provision-wait")
    assert (waited.code, waited.out) == (1, ran.out)


def test_a_file_that_cannot_be_read_gets_a_verdict(agent):
    ran = agent.run("provision", "--provision-config", "/no/such.json")
    assert (ran.code, ran.json["ExitCode"]) == (1, "240")
    assert "cannot read /no/such.json" in ran.json["Error"]
    assert agent.files.exists(COMPLETE)


@pytest.mark.parametrize(("fault", "code"), [("", 0), ("no disk", 4)])
def test_of_simultaneous_callers_one_runs_and_all_get_its_verdict(agent, fault, code):
    class YieldingClock(InstantClock):
        def sleep(self, seconds):
            threading.Event().wait(0.005)
            super().sleep(seconds)

    agent.machine.units["containerd.service"].fails_with = fault
    agent.deliver()
    codes = {}

    def call(*command):
        codes[command] = invoke([*command], replace(agent.machine.host, clock=YieldingClock()))

    commands = [("provision-wait",), LAUNCHER, ("provision",), (*LAUNCHER, "again")]
    threads = [threading.Thread(target=call, args=command, daemon=True) for command in commands]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert [codes[command] for command in commands] == [min(code, 1), code, code, code]
    assert runs(agent) == 1


def test_a_caller_gets_the_verdict_while_the_daemon_holds_the_lock_for_a_reboot(agent):
    agent.deliver()
    agent.start()
    with locked(agent.machine.host, "run", wait=0):
        assert agent.run(*LAUNCHER).json["ExitCode"] == "0"


def test_a_dry_run_lists_changes_and_makes_none(agent):
    before = agent.tree()
    ran = agent.run("provision", "--dry-run", "--provision-config", agent.payload_file())
    assert (ran.code, "write /etc/kubernetes/azure.json" in ran.out) == (0, True)
    bad = agent.payload_file(BAD_LAYOUT)
    assert agent.run("provision", "--dry-run", "--provision-config", bad).code == 1
    assert agent.tree() == before


@pytest.mark.parametrize(
    ("result", "code"),
    [(THEIR_RESULT, 0), ('{"ExitCode": "51"}', 1), ('{"ExitCode": 0}', 1), ("[", 1), (None, 1)],
)
def test_provision_wait_judges_the_result_as_upstream_does(agent, result, code):
    agent.machine.put(COMPLETE)
    if result:
        agent.machine.put(RESULT, result)
    ran = agent.run("provision-wait")
    assert (ran.code, ran.out) == (code, result or "")


def test_a_node_that_agentbaker_provisioned_is_left_alone(agent):
    agent.machine.put(COMPLETE)
    agent.machine.put(RESULT, THEIR_RESULT)
    agent.deliver()
    before = agent.tree()
    ran = agent.run(*LAUNCHER)
    assert (ran.code, ran.out) == (0, THEIR_RESULT)
    assert agent.start().state == "observing"
    assert "left alone" in agent.run("reset").err
    assert agent.tree() == before


class TestLogCollector:
    @pytest.fixture
    def collector(self, agent):
        agent.machine.put(COLLECTOR, "#!/bin/bash\n", 0o755)
        agent.machine.units["containerd.service"].fails_with = "no disk"
        return lambda run: agent.machine.programs.update({"aks-log-collector.sh": run})

    def test_it_sees_the_cause_before_the_platform_does_and_runs_once(self, agent, collector):
        def collect(machine, _command):
            assert not machine.files.exists(COMPLETE)
            return Result(0, machine.files.text(machine.files.link_target(LOG_LINK)))

        collector(collect)
        agent.deliver()
        agent.start()
        assert "failed (exit code 4)" in agent.files.text(OUTPUT)
        assert agent.retry().state == "failed"
        agent.machine.units["containerd.service"].fails_with = ""
        agent.files.remove(COMPLETE)
        assert agent.retry().state == "ready"
        assert len(agent.machine.ran(COLLECTOR)) == 1

    def test_one_that_hangs_leaves_the_verdict_within_cse_timeout(self, agent, collector, internet):
        def hang(machine, command):
            machine.host.sleep(command.timeout)
            raise Failure("it did not finish")

        collector(hang)
        agent.machine.units["containerd.service"].fails_with = ""
        internet.refuse(API_SERVER_NAME)
        assert agent.apply({"cse_timeout": 30}).code == 51
        assert agent.verdict["ExitCode"] == "51"
        assert int(agent.verdict["ExecDuration"]) <= 30
        assert "the log collector failed: it did not finish" in agent.status.warnings


@pytest.mark.parametrize(
    ("path", "content", "named"),
    [
        (hotfixes.POINTER, '{"version": "202604.01.1"}', "version 202604.01.1"),
        (hotfixes.POINTER, '{"version": "1", "hotfixes": {"a": "a.2"}}', ": version a.2, in"),
        (hotfixes.POINTER, '{"scripts_version": "202604.01.3"}', "scripts 202604.01.3"),
        (hotfixes.POINTER, "[1]", "cannot be read"),
        (hotfixes.POINTER, "{}", None),
        (hotfixes.POINTER, "", None),
        (hotfixes.BINARY, "", hotfixes.BINARY),
        (hotfixes.FEATURES, "ENABLE_PROVISIONING_HOTFIX=true\n", "ENABLE_PROVISIONING_HOTFIX"),
        (hotfixes.FEATURES, "ENABLE_PROVISIONING_HOTFIX=false\n", None),
    ],
)
def test_an_images_hotfix_is_named(joinable, path, content, named):
    joinable.machine.put(path, content)
    warnings = hotfixes.hotfix_warnings(joinable.machine.host, joinable.config())
    assert [named in warning for warning in warnings] == ([True] if named else [])


def test_a_payloads_hotfix_is_a_warning_of_the_run(agent):
    assert agent.apply({"enabled_features": {"ENABLE_PROVISIONING_HOTFIX": "true"}}).code == 0
    assert any("hotfix for AgentBaker" in warning for warning in agent.status.warnings)


class TestSwitch:
    @pytest.mark.parametrize(
        ("setting", "tag", "state"),
        [
            ("upstream", "", "observing"),
            ("agent", " Upstream", "observing"),
            ("upstream", "agent", "failed"),
            ("upstream", "neither", "observing"),
            ("agent", "neither", "failed"),
        ],
    )
    def test_the_tag_wins_over_the_setting(self, agent, imds, setting, tag, state):
        configure(agent, provisioner=setting)
        imds.tags[TAG.upper()] = tag
        agent.deliver(BAD_LAYOUT)
        assert agent.start().state == state
        assert agent.files.exists(COMPLETE) == (state == "failed")

    def test_the_original_gets_the_whole_environment_and_plan_the_payload(self, agent, export):
        configure(agent, provisioner="upstream")
        export()
        before = agent.tree()
        with pytest.raises(BecameOriginal) as became:
            agent.run(*START_SCRIPT, "an argument")
        argv, environment = became.value.args
        assert argv == ("/the/script", "an argument")
        assert environment["TLS_BOOTSTRAP_TOKEN"] == TOKEN
        (kept,) = agent.tree().keys() - before.keys()
        assert agent.files.mode(kept) == 0o600
        assert agent.status.state == "observing"
        ran = agent.run("plan")
        assert (ran.code, "azure.json" in ran.out) == (2, True)
        become_another_vm(agent)
        assert "no payload" in agent.run("plan").err

    def test_once_agentbaker_has_begun_a_changed_tag_does_not_start_a_second_run(self, agent, imds):
        imds.tags[TAG] = "upstream"
        agent.deliver()
        with pytest.raises(BecameOriginal):
            agent.run(*LAUNCHER)
        imds.tags.clear()
        with pytest.raises(BecameOriginal):
            agent.run(*START_SCRIPT)
        assert agent.start().state == "observing"
        assert agent.run("provision").code == 185
        assert (runs(agent), agent.run("plan").code) == (0, 2)

    def test_a_node_of_the_agents_stays_the_agents(self, agent):
        agent.deliver()
        agent.start()
        configure(agent, provisioner="upstream")
        agent.reboot()
        assert (agent.run(*LAUNCHER).code, agent.start().state) == (0, "ready")

    def test_a_captured_image_can_go_upstream(self, agent):
        agent.deliver()
        agent.start()
        become_another_vm(agent)
        configure(agent, provisioner="upstream")
        agent.deliver()
        with pytest.raises(BecameOriginal):
            agent.run(*LAUNCHER)
        assert not agent.files.exists(COMPLETE)
        agent.machine.put(COMPLETE)
        agent.reboot()
        configure(agent, provisioner="agent")
        assert (agent.start().state, runs(agent)) == ("observing", 1)

    def test_without_imds_the_setting_decides(self, agent):
        configure(agent, imds_url="no URL", provisioner="upstream")
        agent.deliver()
        assert agent.start().state == "observing"
        configure(agent, provisioner="agent")
        assert (agent.run(*LAUNCHER).code, agent.status.will_retry) == (234, True)
        configure(agent, imds_url="")
        assert agent.retry().state == "ready"


class TestImages:
    def test_the_old_vms_verdict_and_payload_are_not_taken(self, agent, variables):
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
        assert len(agent.machine.ran("openssl", "genrsa")) == 2

    def test_a_bake_runs_once_and_the_second_stage_gets_its_own_verdict(self, agent, export):
        agent.deliver({"pre_provision_only": True})
        assert [agent.run(*LAUNCHER).code, agent.run(*LAUNCHER).code, runs(agent)] == [0, 0, 1]
        assert not agent.files.exists(COMPLETE)
        export(NVIDIA_MIG_PROFILE_LAYOUT="MIG9g")
        assert agent.run(*START_SCRIPT).json["ExitCode"] == "240"
        assert agent.files.exists(COMPLETE)

    def test_the_payload_of_agentbakers_own_bake_is_passed_over(self, agent, export):
        agent.deliver({"pre_provision_only": True})
        os.utime(agent.files.path(CONFIG_FILE), (1, 1))
        agent.machine.put(BASE_COMPLETE)
        agent.machine.put(RESULT, THEIR_RESULT)
        assert agent.start().state == "waiting-for-payload"
        export()
        assert agent.run(*START_SCRIPT).json["Output"] != "theirs"
        assert agent.api.nodes

    def test_reset_refuses_a_live_node(self, agent):
        agent.apply()
        before = agent.tree(but=())
        assert agent.run("reset").code == 185
        assert agent.tree(but=()) == before

    def test_reset_leaves_no_secret_and_no_verdict(self, agent):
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

    def test_reset_on_a_builder_writes_nothing(self, agent):
        before = agent.tree()
        agent.start()
        assert agent.run("reset").code == 0
        assert agent.tree() == before
