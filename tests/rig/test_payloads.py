import json
from types import SimpleNamespace

import pytest

from tests.rig.payloads import completed

CLUSTER = SimpleNamespace(token="abcdef.0123456789abcdef", ca_pem="ca", version="1.34.3")


def test_only_what_is_missing_is_filled_in_whatever_the_spelling():
    given = {"version": "v1", "kubernetesVersion": "1.33.0", "apiServerConfig": {}}
    assert json.loads(completed(json.dumps(given).encode(), CLUSTER)) == {
        "version": "v1",
        "kubernetesVersion": "1.33.0",
        "apiServerConfig": {"api_server_name": "api.rig.test"},
        "bootstrapping_config": {"tls_bootstrapping_token": CLUSTER.token},
        "kubernetes_ca_cert": "Y2E=",
    }


@pytest.mark.parametrize("content", [b"A=1", b"\x1f\x8b\xff", b"[]", b'{"ignition": {}}', b"{"])
def test_anything_else_passes_through(content):
    assert completed(content, CLUSTER) == content
