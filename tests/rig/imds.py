"""A mock of Azure's Instance Metadata Service that is as strict as the documented one."""

import base64
import json
import time
import uuid
from collections import deque
from dataclasses import dataclass, field
from urllib.parse import parse_qs, urlsplit

from tests.rig import network

FIRST_VERSION_WITH_USER_DATA = "2021-01-01"
REQUESTS_PER_SECOND = 5


@dataclass
class Imds:
    """Every field may be changed while the VM runs."""

    vm_size: str
    user_data: bytes = b""
    tags: dict = field(default_factory=dict)
    vm_id: str = field(default_factory=lambda: str(uuid.uuid4()))
    secondary_macs: list = field(default_factory=list)
    _served_at: deque = field(default_factory=lambda: deque(maxlen=REQUESTS_PER_SECOND))

    def respond(self, request):
        request.reply(*self._answer(request))

    def _answer(self, request):
        url = urlsplit(request.path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        if request.command != "GET":
            return _error(405, "Method not allowed")
        if request.headers["Metadata"] != "true" or "X-Forwarded-For" in request.headers:
            return _error(400, "Required metadata header not specified, or request was forwarded")
        if "api-version" not in query:
            return _error(400, "api-version was not specified in the request")
        if self._is_throttled():
            return _error(429, "Too many requests")

        value = {"metadata": {"instance": self._instance(query["api-version"])}}
        try:
            for name in url.path.strip("/").split("/"):
                value = value[int(name) if isinstance(value, list) else name]
        except (LookupError, TypeError, ValueError):
            return _error(404, "Not found")
        if not isinstance(value, str):
            return 200, json.dumps(value), "application/json"
        if query.get("format") != "text":
            return _error(400, "A leaf needs format=text")
        return 200, value, "text/plain"

    def _is_throttled(self):
        now = time.monotonic()
        if len(self._served_at) == REQUESTS_PER_SECOND and now - self._served_at[0] < 1:
            return True
        self._served_at.append(now)
        return False

    def _instance(self, api_version):
        compute = {
            "azEnvironment": "AzurePublicCloud",
            "customData": "",
            "location": "westus3",
            "name": "aks-rig-vmss_0",
            "osProfile": {"adminUsername": "azureuser", "computerName": network.NODE_NAME},
            "osType": "Linux",
            "resourceGroupName": "MC_rig_rig_westus3",
            "subscriptionId": "00000000-0000-4000-8000-000000000001",
            "tags": ";".join(f"{name}:{value}" for name, value in self.tags.items()),
            "tagsList": [{"name": name, "value": value} for name, value in self.tags.items()],
            "vmId": self.vm_id,
            "vmScaleSetName": "aks-rig-vmss",
            "vmSize": self.vm_size,
            "zone": "",
        }
        if api_version >= FIRST_VERSION_WITH_USER_DATA:
            compute["userData"] = base64.b64encode(self.user_data).decode()
        interface = {
            "ipv4": {
                "ipAddress": [{"privateIpAddress": network.NODE_ADDRESS, "publicIpAddress": ""}],
                "subnet": [{"address": "10.0.2.0", "prefix": "24"}],
            },
            "ipv6": {"ipAddress": []},
            "macAddress": network.NODE_MAC.replace(":", "").upper(),
        }
        others = [{"macAddress": mac.replace(":", "").upper()} for mac in self.secondary_macs]
        return {"compute": compute, "network": {"interface": [interface, *others]}}


def _error(status, message):
    return status, json.dumps({"error": message}), "application/json"
