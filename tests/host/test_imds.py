import json

import pytest

from aks_node_agent.config.failure import Failure
from aks_node_agent.host import imds

INSTANCE = {
    "compute": {
        "vmId": "id-1",
        "name": "pool_0",
        "vmSize": "Standard_D4s_v5",
        "location": "westus3",
        "subscriptionId": "sub",
        "resourceGroupName": "MC_rg",
        "vmScaleSetName": "pool",
        "tagsList": [{"name": "SkipGpuDriverInstall", "value": "True"}],
    },
    "network": {
        "interface": [
            {
                "macAddress": "000D3AF806EC",
                "ipv4": {"ipAddress": [{"privateIpAddress": "10.0.0.4", "publicIpAddress": ""}]},
                "ipv6": {"ipAddress": []},
            }
        ]
    },
}
ANSWER = (200, json.dumps(INSTANCE))


def test_instance_metadata_is_read_with_the_header_and_past_any_proxy(scripted_imds, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    monkeypatch.setenv("no_proxy", "")
    scripted_imds.answers = [ANSWER]
    found = imds.instance(scripted_imds.host)
    assert found == imds.InstanceMetadata(
        *("id-1", "pool_0", "Standard_D4s_v5", "westus3", "sub", "MC_rg", "pool"),
        tags={"SkipGpuDriverInstall": "True"},
        nics=(imds.Nic("00:0d:3a:f8:06:ec", ("10.0.0.4",)),),
    )
    assert found.tag_is_true("skipgpudriverinstall")
    assert not found.tag_is_true("other")
    [(path, headers)] = scripted_imds.requests
    assert (path, headers["Metadata"]) == ("/metadata/instance?api-version=2021-02-01", "true")


@pytest.mark.parametrize("status", [404, 410, 429, 500, 503, 200, None])
def test_passing_trouble_is_retried_within_the_rate_limit(scripted_imds, status):
    scripted_imds.answers = [(status, ""), ANSWER]
    assert imds.instance(scripted_imds.host).vm_id == "id-1"
    assert scripted_imds.host.clock.now() >= 1 / 5


def test_retry_after_is_honoured(scripted_imds):
    scripted_imds.answers = [(429, "", ("Retry-After", "7")), ANSWER]
    imds.instance(scripted_imds.host)
    assert scripted_imds.host.clock.now() == 7


@pytest.mark.parametrize(("deadline", "least", "most"), [(900, 70, 90), (5, 1, 5)])
def test_an_outage_is_waited_out_and_then_is_234(scripted_imds, deadline, least, most):
    scripted_imds.answers = [(410, "")]
    with pytest.raises(Failure, match="HTTP 410") as caught:
        imds.instance(scripted_imds.host.within(deadline))
    assert (caught.value.code, caught.value.transient) == (234, True)
    assert least < scripted_imds.host.clock.now() <= most


@pytest.mark.parametrize(
    "answer", [(400, ""), (302, "", ("Location", "/other")), (200, "<html>"), (200, "[]")]
)
def test_a_wrong_answer_is_neither_retried_nor_followed(scripted_imds, answer):
    scripted_imds.answers = [answer]
    with pytest.raises(Failure) as caught:
        imds.instance(scripted_imds.host)
    assert (caught.value.code, len(scripted_imds.requests)) == (234, 1)


@pytest.mark.parametrize(
    ("answer", "expected"), [((200, "e30=\n"), b"e30="), ((200, ""), None), ((404, "no"), None)]
)
def test_user_data(scripted_imds, answer, expected):
    scripted_imds.answers = [answer]
    assert imds.user_data(scripted_imds.host) == expected
    [(path, _)] = scripted_imds.requests
    assert path == "/metadata/instance/compute/userData?api-version=2021-01-01&format=text"


def test_only_an_azure_vm_has_an_imds_by_default(machine):
    machine.put(imds.CHASSIS_TAG_FILE, "Some other cloud\n")
    assert imds.address(machine.host) == ""
    assert (imds.instance(machine.host), imds.user_data(machine.host)) == (None, None)
    machine.put(imds.CHASSIS_TAG_FILE, "7783-7084-3265-9085-8269-3286-77\n")
    assert imds.address(machine.host) == imds.AZURE_URL
