"""State that is damaged, missing or from a newer release."""

import json
import zlib

import pytest

from aks_node_agent.host import records
from tests.reliability.campaign import STATE, before_each_write, differences
from tests.support.nvidia import plug_gpus
from tests.support.paths import RESULT, STATUS
from tests.support.payloads import CONFIG_FILE

ULIMITS = {"custom_linux_os_config": {"ulimit_config": {"no_file": "4096"}}}
ULIMIT_FILE = "/etc/systemd/system/containerd.service.d/set_ulimits.conf"


class Killed(BaseException):
    pass


@pytest.fixture
def node(agent):
    assert agent.apply(ULIMITS).code == 0
    return agent


def one_letter_changed(content):
    """It stays valid JSON."""
    at = content.rindex(b'": ') - 1 if b'"content"' not in content else content.index(b'"eyJ') + 9
    return content[:at] + (b"A" if content[at : at + 1] != b"A" else b"B") + content[at + 1 :]


def test_any_one_record_may_be_damaged(bench):
    agent = bench.agent
    assert agent.apply({"gpu_config": {"gpu_instance_profile": "MIG7g"}}).code == 0
    healthy, wanted = bench.copy(), bench.outcome()
    records = agent.files.glob(f"{STATE}/*.json")
    assert len(records) >= 6
    for path in records:
        bench.restore(healthy)
        agent.machine.put(path, one_letter_changed(agent.files.read(path)), 0o600)
        assert agent.start().state == "ready", path
        assert agent.run("apply").code == 0, path
        others = differences(bench.outcome(), wanted).keys() - {"status"}
        assert all(each.startswith(path) for each in others), (path, others)


@pytest.mark.parametrize("damage", [b"", b"\0" * 100, b"[]", b'{"format": 1}', None])
def test_the_accepted_payload_is_never_lost(node, damage):
    path = f"{STATE}/accepted.json"
    original = node.files.read(path)
    node.machine.put(path, one_letter_changed(original) if damage is None else damage)
    node.deliver()  # the source has moved on, and must not be taken instead
    status = node.start()
    assert (status.state, node.files.read(path)) == ("ready", original)
    assert (node.files.exists(f"{path}.damaged"), node.files.exists(ULIMIT_FILE)) == (True, True)
    assert any("was damaged" in text for text in status.warnings)


def test_a_damaged_ledger_comes_back_with_no_edit_overwritten(node):
    node.machine.put(f"{STATE}/ledger.json", "{")
    node.machine.put("/etc/containerd/config.toml", "edited")
    warnings = node.start().warnings
    assert ("was damaged" in warnings[0], "config.toml: edited" in warnings[1]) == (True, True)
    node.machine.put(f"{STATE}/ledger.json", "{")
    assert node.apply().code == 0
    assert not node.files.exists(ULIMIT_FILE)


@pytest.mark.parametrize("record", ["accepted", "ledger", "vm"])
def test_state_from_a_newer_release_is_refused_and_left_alone(node, record):
    node.machine.put(f"{STATE}/{record}.json", json.dumps({"format": 99}))
    before = node.tree()
    ran = node.apply()
    assert (ran.code, "has format 99" in ran.err, node.tree()) == (240, True, before)


@pytest.mark.parametrize("damage", ["{", "[]", '{"phases": [1]}', "\0"])
def test_a_damaged_status_file_is_no_status(agent, damage):
    agent.machine.put(STATUS, damage)
    assert agent.run("status").code == 4
    assert agent.start().state == "waiting-for-payload"


def test_a_repair_that_failed_is_taken_up_by_a_new_daemon(node):
    containerd = node.machine.units["containerd.service"]
    node.start()
    node.machine.cri_status = "error"
    assert node.run("apply").code == 4
    node.machine.cri_status = "ok"
    assert (node.start().state, node.verdict["ExitCode"], containerd.starts) == ("ready", "0", 1)


def test_the_early_verdict_of_an_a100_is_replaced_even_after_a_kill(agent, nvml):
    def kill(event, path):
        if path == RESULT:
            raise Killed

    plug_gpus(agent.machine, nvml, "a100-80gb", 1)
    agent.deliver({"gpu_config": {"gpu_instance_profile": "MIG7g"}})
    assert agent.start().state == "reboot-pending"
    nvml.reboot()
    agent.reboot()
    agent.files.remove(CONFIG_FILE)
    with before_each_write(agent.machine, kill), pytest.raises(Killed):
        agent.start()
    assert "reboot is pending" in agent.verdict["Output"]
    assert agent.start().state == "ready"
    assert "reboot is pending" not in agent.verdict["Output"]


def with_unknown_keys(content):
    """The record as a later release of the same format might write it."""
    record = {key: it for key, it in json.loads(content).items() if key not in ("format", "crc32")}
    owned = record.get("owned", {}).values()
    claims = (each["claim"] for each in owned)
    for part in filter(
        None, (record, record.get("instance"), record.get("status"), *owned, *claims)
    ):
        part["from_the_future"] = 1
    return json.dumps({"format": 1, "crc32": zlib.crc32(json.dumps(record).encode()), **record})


def test_unknown_keys_are_ignored(bench, scripted_imds):
    agent = bench.agent
    agent.machine.configure(imds_url=scripted_imds.host.settings.imds_url)
    scripted_imds.answers = [(200, json.dumps({"compute": {"location": "westus3"}}))]
    assert agent.apply({"gpu_config": {"gpu_instance_profile": "MIG7g"}}).code == 0
    for path in agent.files.glob(f"{STATE}/**/*.json"):
        agent.machine.put(path, with_unknown_keys(agent.files.read(path)), 0o600)
    assert (agent.start().state, agent.status.warnings) == ("ready", [])
    assert (agent.run("blame").code, agent.run("apply", "--json").json["changes"]) == (0, [])
    assert agent.files.glob(f"{STATE}/**/*.damaged") == []


def damage_both_copies(node):
    for name in ("accepted", "accepted-spare"):
        node.machine.put(f"{STATE}/{name}.json", "{")
    node.run("status")  # Whoever reads them first, the daemon has to tell.


def make_unparsable(node):
    for name in ("accepted", "accepted-spare"):
        record = json.loads(node.files.read(f"{STATE}/{name}.json"))
        del record["crc32"]
        node.machine.put(f"{STATE}/{name}.json", json.dumps({**record, "content": "e3t7"}))


@pytest.mark.parametrize("harm", [damage_both_copies, make_unparsable])
def test_a_lost_payload_is_reported_and_a_good_file_replaces_it(node, harm):
    node.deliver()
    harm(node)
    status = node.start()
    assert (status.state, node.files.exists(ULIMIT_FILE)) == ("degraded", True)
    assert any("the stored payload is lost" in text for text in status.warnings)
    assert (node.run("status").code, node.condition["status"]) == (0, "True")
    assert (node.apply().code, node.files.exists(ULIMIT_FILE)) == (0, False)
    assert (node.run("apply").code, node.start().state, node.status.warnings) == (0, "ready", [])


def test_any_record_may_be_a_directory(bench):
    agent, host = bench.agent, bench.machine.host
    assert agent.apply({"gpu_config": {"gpu_instance_profile": "MIG7g"}}).code == 0
    ours = [it for it in records.ALL if it.name.endswith(".json") and not it.is_shared]
    # The two copies of the accepted payload take turns.
    for spared, profile in ((records.ACCEPTED, "MIG3g"), (records.ACCEPTED_SPARE, "MIG2g")):
        for record in (it for it in ours if it is not spared):
            record.remove(host)
            agent.machine.put(f"{record.path(host)}/in it")
        assert agent.start().state == "ready"
        assert agent.apply({"gpu_config": {"gpu_instance_profile": profile}}).code == 0
        assert (agent.run("status").code, agent.run("blame").code) == (0, 0)
