import os
from dataclasses import replace

import pytest

from aks_node_agent.payload.findings import BadPayload
from aks_node_agent.payload.reader import read
from aks_node_agent.payload.sources import find
from tests.support import payloads
from tests.support.payloads import COMMAND_FILE, CONFIG_FILE, JOINABLE, as_bytes, b64

OVF_ENV = "/var/lib/waagent/ovf-env.xml"
CUSTOM_DATA = "/var/lib/waagent/CustomData"
CLOUD_INIT = "/var/lib/cloud/instance/user-data.txt"


def test_precedence(machine, scripted_imds):
    files = {
        COMMAND_FILE: payloads.cse_command(payloads.JOINABLE_VARIABLES),
        CONFIG_FILE: JOINABLE,
        OVF_ENV: payloads.ovf_env(JOINABLE),
        CUSTOM_DATA: b64(JOINABLE),
        CLOUD_INIT: payloads.gzipped(payloads.mime(JOINABLE)),
    }
    scripted_imds.answers = [(200, b64(JOINABLE))]
    for path, content in files.items():
        machine.put(path, as_bytes(content))
    for path, content in files.items():
        document = find(scripted_imds.host)
        assert (document.source, document.content) == (path, as_bytes(content))
        assert read(document).warnings == ()
        machine.files.path(path).unlink()
    assert scripted_imds.requests == []
    [warning] = read(find(scripted_imds.host)).warnings
    assert "any process on the VM can read, holds bootstrapping_config.tls" in str(warning)


def test_custom_data_without_a_payload_falls_through_and_says_so_once(machine, scripted_imds):
    machine.put(OVF_ENV, payloads.ovf_env(payloads.classic_custom_data()))
    machine.put(CLOUD_INIT, payloads.classic_custom_data())
    scripted_imds.answers = [(200, b64(JOINABLE))]
    warnings = []
    assert find(replace(scripted_imds.host, warn=warnings.append)).source == "IMDS user data"
    [warning] = warnings
    assert warning.startswith(f"{OVF_ENV}: this cloud-config holds no payload")


def test_a_vm_without_custom_data_is_neither_waited_for_nor_remarked_on(machine):
    machine.put(OVF_ENV, payloads.ovf_env(None))
    machine.put(CLOUD_INIT, "")
    assert find(replace(machine.host, warn=pytest.fail)) is None
    assert machine.host.clock.now() == 0


@pytest.mark.parametrize("written", [0, 30, 200, -100])
@pytest.mark.parametrize(
    "payload", [JOINABLE, payloads.cse_command(payloads.JOINABLE_VARIABLES)], ids=["json", "cse"]
)
def test_a_half_written_file_is_looked_at_again(machine, payload, written):
    machine.put(CONFIG_FILE, as_bytes(payload)[:written])
    machine.host.clock.sleep = lambda _: machine.put(CONFIG_FILE, as_bytes(payload))
    assert find(machine.host).content == as_bytes(payload)


def test_a_file_that_stays_broken_is_refused_rather_than_passed_over(machine):
    machine.put(CONFIG_FILE, as_bytes(JOINABLE)[:-1])
    machine.put(CUSTOM_DATA, b64(JOINABLE))
    with pytest.raises(BadPayload, match=f"{CONFIG_FILE}: line 1"):
        read(find(machine.host))


def test_files_of_a_captured_image_are_passed_over(machine):
    machine.put(CONFIG_FILE, as_bytes(JOINABLE))
    machine.put(CUSTOM_DATA, b64(JOINABLE))
    os.utime(machine.files.path(CONFIG_FILE), (1000, 1000))
    assert find(machine.host, written_after=2000).source == CUSTOM_DATA
