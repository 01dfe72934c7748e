"""An HTTPS stand-in for the API server, as a node's credential finds it."""

import json
import zlib
from urllib.parse import unquote

from tests.rig.payloads import merged
from tests.support.payloads import TOKEN

BUDGET_REFUSAL = {
    "message": "Cannot evict pod as it would violate the pod's disruption budget.",
    "details": {
        "causes": [{"message": "The disruption budget b needs 1 healthy pods and has 1 currently"}]
    },
}


class ApiServer:
    """Takes `tokens`, and client certificates while `takes_certificates`."""

    def __init__(self):
        self.tokens = {TOKEN}
        self.takes_certificates = True
        self.protected_labels = set()
        """Those that an admission webhook keeps a node from changing."""
        self.nodes = {}
        self.pods = []
        self.delete_pod = self.pods.remove
        """What a deletion does. It returns True to refuse, as an admission webhook would."""
        self.budgeted = set()
        """The names of the pods whose disruption budget allows no eviction."""
        self.evicted = []
        self.on_patch = lambda node: None
        self.events = []
        self.requests = []

    def respond(self, request):
        self.requests.append((request.command, request.path))
        body = request.rfile.read(int(request.headers.get("Content-Length", 0)))
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        has_certificate = bool(request.connection.getpeercert())
        if (token and token not in self.tokens) or (
            has_certificate and not self.takes_certificates
        ):
            status, answer = 401, {}
        elif request.path == "/version":
            status, answer = 200, {}
        elif not has_certificate:
            status, answer = 403, {}
        else:
            status, answer = self._act(request.command, unquote(request.path).split("/")[3:], body)
        request.reply(status, json.dumps(answer), "application/json")

    def _act(self, method, path, body):
        match method, *path:
            case "GET", "nodes", name if name in self.nodes:
                return 200, _versioned(self.nodes[name])
            case "PATCH", "nodes", name, "status" if name in self.nodes:
                status = self.nodes[name]["status"]
                both = [*status["conditions"], *json.loads(body)["status"]["conditions"]]
                status["conditions"] = list({each["type"]: each for each in both}.values())
                return 200, self.nodes[name]
            case "PATCH", "nodes", name if name in self.nodes:
                return self._patch(self.nodes[name], json.loads(body))
            case "POST", "namespaces", "default", "events":
                self.events.append(json.loads(body))
                return 201, self.events[-1]
        return self._act_on_pods(method, path)

    def _patch(self, node, patch):
        if patch["metadata"].pop("resourceVersion", _version(node)) != _version(node):
            return 409, {}
        if patch["metadata"].get("labels", {}).keys() & self.protected_labels:
            return 403, {}
        node["spec"] = merged(node.get("spec", {}), patch.get("spec", {}))
        for field, changes in patch["metadata"].items():
            node["metadata"][field] = merged(node["metadata"].get(field, {}), changes)
        self.on_patch(node)
        return 200, node

    def _act_on_pods(self, method, path):
        match method, *path:
            case "GET", query if query.startswith("pods"):
                # The Node authorizer lets a kubelet list only the pods of its own node.
                if (
                    name := query.removeprefix("pods?fieldSelector=spec.nodeName=")
                ) not in self.nodes:
                    return 403, {}
                return 200, {"items": [it for it in self.pods if it["spec"]["nodeName"] == name]}
            case "DELETE", "namespaces", namespace, "pods", name:
                for pod in self._named(namespace, name):
                    return (403, {}) if self.delete_pod(pod) else (200, pod)
            case "POST", "namespaces", namespace, "pods", name, "eviction":
                for pod in self._named(namespace, name):
                    if name in self.budgeted:
                        return 429, BUDGET_REFUSAL
                    self.evicted.append(name)
                    pod["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
                    return 201, {}
        return 404, {}

    def _named(self, namespace, name):
        wanted = {"namespace": namespace, "name": name}.items()
        return [pod for pod in self.pods if wanted <= pod["metadata"].items()]


def _version(node):
    """Tests edit a Node in place, so its content stands for its version."""
    return str(zlib.crc32(json.dumps(node).encode()))


def _versioned(node):
    return merged(node, {"metadata": {"resourceVersion": _version(node)}})
