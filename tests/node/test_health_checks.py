"""What the daemon finds between runs, and what the cluster hears of it."""

import subprocess

import pytest

from aks_node_agent import __version__
from aks_node_agent.gpu.units import DEVICE_PLUGIN
from aks_node_agent.host.locks import locked
from tests.support.internet import API_SERVER_NAME
from tests.support.nvidia import plug_gpus
from tests.support.watched import PROFILES, Watched, log_xid


@pytest.mark.parametrize(
    ("harm", "reason", "cause", "hint"),
    [
        (Watched.unplug, "GpuLost", "0002:00:00.0 has left the PCI bus", "reboot"),
        (Watched.lose, "GpuLost", "GPU 1", "reboot"),
        (Watched.double_bit_error, "GpuError", "Xid 48 (double-bit ECC error)", "reset the GPU"),
        (Watched.mismatch, "DriverMismatch", "library", "eboot"),
        (Watched.fail_fabric_manager, "FabricDown", "fabricmanager.service is failed", "journal"),
        (Watched.destroy_slices, "MigDrift", "is not on GPUs 0", "apply"),
        (Watched.fail_plugin, "UnitFailed", "device-plugin.service is failed", "journalctl"),
    ],
    ids=lambda it: getattr(it, "__name__", ""),
)
def test_a_fault_shows_at_the_next_check_and_goes_with_its_cause(
    watched, harm, reason, cause, hint
):
    mend = harm(watched)
    status = watched.check()
    assert (status.state, watched.reason) == ("degraded", reason)
    assert cause in status.error
    assert cause in watched.agent.condition["message"]
    assert hint in status.hint
    assert watched.agent.run("status", "--check").code == 1
    if reason in ("GpuLost", "GpuError"):
        assert "aks-node-agent apply" not in watched.agent.run("status").out

    assert (watched.check().state, watched.events) == ("degraded", [reason])
    mend()
    repairs = ["MigLayoutChanged"] * (reason == "MigDrift")
    assert (watched.check().state, watched.reason) == ("ready", None)
    assert watched.events == [reason, *repairs]


def test_a_gpu_on_which_nvml_hangs_is_lost(unstarted):
    watched = unstarted.start()
    watched.agent.configure(nvml_timeout=1)
    watched.agent.start()
    watched.nvml.fault("DeviceGetMigMode", "hang", gpu=1)
    watched.agent.daemon.fault_suspected()
    assert ("GPU 1" in watched.agent.wake().error, watched.reason) == (True, "GpuLost")


def test_failed_row_remapping_and_a_failed_fabric_are_read_from_the_driver(unstarted):
    watched = unstarted.start({})
    watched.nvml.fabric("failed")
    assert ("fabric is not ready" in watched.check().error, watched.reason) == (True, "FabricDown")
    watched.nvml.wear(gpu=1)
    assert "row remapping has failed on GPU 1" in watched.check().error
    assert (watched.reason, "redeploy" in watched.agent.status.hint) == ("GpuError", True)


def test_the_reason_is_the_gravest_and_the_message_has_every_fault(watched):
    watched.fail_plugin()
    watched.double_bit_error()
    replug = watched.unplug()
    status = watched.check()
    assert [it["reason"] for it in status.problems] == ["GpuLost", "GpuError", "UnitFailed"]
    assert watched.reason == "GpuLost"
    assert all(it["message"] in watched.agent.condition["message"] for it in status.problems)
    replug()
    assert (watched.check().state, watched.reason) == ("degraded", "GpuError")


def test_a_removal_or_an_xid_brings_the_check_forward(watched):
    watched.unplug()
    assert watched.agent.wake().state == "ready"
    watched.agent.daemon.fault_suspected()
    assert watched.agent.wake().state == "degraded"


def test_an_interval_of_0_turns_the_checks_off(unstarted):
    watched = unstarted.start(health_interval=0)
    watched.unplug()
    watched.agent.daemon.fault_suspected()
    assert (watched.agent.after(3600).state, watched.agent.daemon.pause()) == ("ready", None)


def test_an_applications_xid_and_an_edited_file_degrade_nothing(watched):
    for xid in (13, 31, 43):
        log_xid(watched.machine, xid)
    path = "/etc/default/kubelet"
    original = watched.agent.files.text(path)
    watched.agent.files.path(path).write_text("edited")
    status = watched.check()
    assert (status.state, watched.reason) == ("ready", None)
    assert [path in warning for warning in status.warnings] == [True]
    watched.agent.files.path(path).write_text(original)
    assert watched.check().warnings == []


def test_the_status_lists_only_the_instances_that_exist(watched):
    watched.destroy_slices()
    assert [gpu["instances"] for gpu in watched.check().gpus] == [[], []]


def test_a_wrong_allocatable_is_drift_after_two_minutes(watched):
    allocatable = watched.api.nodes["aks-node-0"]["status"]["allocatable"]
    allocatable["nvidia.com/mig-3g.40gb"] = "0"
    assert watched.check(4).state == "ready"
    assert "2 of the GPUs' 4 devices are missing" in watched.check().error
    assert watched.reason == "MigDrift"
    watched.plugin.report()
    assert watched.check().state == "ready"


def test_a_unit_that_keeps_restarting_has_failed(agent):
    agent.deliver()
    agent.start()
    agent.machine.units["kubelet.service"].restarts = 5
    agent.daemon.fault_suspected()
    assert agent.wake().error == "kubelet.service keeps restarting"
    assert agent.condition["reason"] == "UnitFailed"


def test_a_steady_node_is_only_read(watched):
    agent = watched.agent
    watched.check()
    files, status = agent.tree(), agent.files.stamp("/run/aks-node-agent/status.json")
    watched.api.requests.clear()
    watched.machine.commands.clear()
    watched.nvml.calls(clear=True)
    watched.check(2)
    assert {method for method, _ in watched.api.requests} == {"GET"}
    assert {argv[1] for argv in watched.machine.ran("systemctl")} == {"show"}
    assert (agent.tree(), agent.files.stamp("/run/aks-node-agent/status.json")) == (files, status)
    assert watched.nvml.calls() == []


def test_no_process_holds_a_gpu_between_checks(watched, monkeypatch):
    children, start = [], subprocess.Popen

    def noting(*arguments, **options):
        children.append(start(*arguments, **options))
        return children[-1]

    monkeypatch.setattr(subprocess, "Popen", noting)
    watched.check(2)
    assert [child.returncode is None for child in children] == [False, False]


@pytest.mark.parametrize("lock", ["run", "mig"])
def test_a_check_yields_to_a_run_and_to_the_partitioner(watched, lock):
    watched.destroy_slices()
    watched.nvml.calls(clear=True)
    with locked(watched.machine.host, lock, wait=0):
        assert (watched.check().state, watched.nvml.calls(reads=True)) == ("ready", [])
    assert watched.agent.after(5).state == "degraded"


def test_gpus_that_are_not_ours_are_left_alone(agent, nvml):
    plug_gpus(agent.machine, nvml, "h100-80gb", 1)
    agent.deliver({"gpu_config": {"enable_nvidia": False}})
    agent.start()
    nvml.calls(clear=True)
    log_xid(agent.machine, 79)
    assert (agent.after(60).state, nvml.calls(reads=True)) == ("ready", [])


def test_a_fault_during_an_api_outage_is_sent_when_the_server_is_back(watched, internet):
    routes = dict(internet.routes)
    internet.refuse(API_SERVER_NAME)
    assert watched.check().state == "ready"
    watched.unplug()
    assert (watched.check().state, watched.reason) == ("degraded", None)
    internet.routes.update(routes)
    watched.check()
    assert (watched.reason, watched.events) == ("GpuLost", ["GpuLost"])


def test_a_flapping_fault_posts_one_event_in_five_minutes(agent):
    agent.deliver()
    agent.start()
    containerd, counts = agent.machine.units["containerd.service"], []
    for _ in range(6):
        containerd.active = "failed"
        assert (agent.after(30).state, agent.condition["status"]) == ("degraded", "True")
        counts.append(len(agent.api.events))
        containerd.active = "active"
        assert (agent.after(35).state, agent.condition["status"]) == ("ready", "False")
    assert counts == [1, 1, 1, 1, 1, 2]


def test_with_one_gpu_lost_the_others_can_still_change(watched):
    watched.lose()
    watched.plugin.lost_gpus = {1}
    watched.check()
    ran = watched.agent.run("apply", "--force", "--mig-layout", "MIG7g")
    assert watched.nvml.layouts() == [["7g.80gb"], PROFILES], ran.err
    assert (watched.check().state, watched.reason) == ("degraded", "GpuLost")
    assert watched.units[DEVICE_PLUGIN].active == "active"
    assert watched.plugin.offered == {"mig-7g.80gb": 1}


def test_the_version_is_in_the_status_and_on_the_node(agent):
    agent.apply()
    annotations = agent.api.nodes["aks-node-0"]["metadata"]["annotations"]
    assert annotations["aks-node-agent/version"] == __version__
    assert agent.run("status", "--json").json["version"] == __version__


def test_a_unit_that_a_run_has_restarted_does_not_count_its_earlier_crashes(agent):
    agent.deliver()
    agent.start()
    agent.machine.units["kubelet.service"].restarts = 2
    assert agent.apply({"kubelet_config": {"kubelet_flags": {"--max-pods": "50"}}}).code == 0
    agent.daemon.fault_suspected()
    assert agent.wake().state == "ready"


def test_nor_does_a_device_plugin_that_a_change_of_layout_has_restarted(watched):
    watched.units[DEVICE_PLUGIN].restarts = 2
    watched.nvml.empty()
    assert watched.agent.run("apply").code == 0
    watched.agent.daemon.fault_suspected()
    assert watched.agent.wake().state == "ready"
