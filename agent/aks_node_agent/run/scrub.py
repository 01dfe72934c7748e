"""Hides secrets in what other programs have logged or been configured with."""

import contextlib
import re

from aks_node_agent.config.failure import Failure
from aks_node_agent.config.model import secrets_of
from aks_node_agent.config.model.views import hide_url_secrets
from aks_node_agent.config.redaction import Redactor
from aks_node_agent.config.secret import HIDDEN
from aks_node_agent.host.machine import Host
from aks_node_agent.run import accepted

# A log outlives the payload that it came from, and a node that others provisioned has none.
# In each pattern, the group is what stays.
_SECRET_SHAPES = (
    re.compile(r"(PRIVATE KEY-----)(?:\s|\\n)[\w\s\\+/=]{32,}"),
    re.compile(r"(\b[a-z0-9]{6}\.)(?=[a-z]*\d)[a-z0-9]{16}\b"),  # a bootstrap token
    re.compile(r"(\b(?:Bearer|Basic) )[\w.~+/=-]{16,}"),
    re.compile(r'(?i)((?:secret|password|token|auth)"? ?[:=] ?")(?:[^"\\\n]|\\.)+'),
)


class Scrubber(Redactor):
    """Hides the secrets of the node's payloads, and whatever else has the shape of one."""

    def __init__(self, host: Host) -> None:
        super().__init__()
        for saved in (accepted.load(host, "accepted"), accepted.load(host, "candidate")):
            with contextlib.suppress(Failure):
                self.learn(secrets_of(saved.config) if saved else ())

    def __call__(self, text: str) -> str:
        text = hide_url_secrets(super().__call__(text))
        for shape in _SECRET_SHAPES:
            text = shape.sub(rf"\1{HIDDEN}", text)
        return text
