"""The D-Bus object. Its handlers run on the bus thread, so each of them returns at once."""

import json
from collections.abc import Callable
from importlib.resources import files
from typing import Any

from pydbus.generic import signal

from aks_node_agent.payload.document import Document
from aks_node_agent.report.status import Status
from aks_node_agent.run.request import Request

NAME = "com.microsoft.AksNodeAgent1"
PATH = "/com/microsoft/AksNodeAgent1"
_OPTIONS = {"mig_layout": str, "force": bool}

Submit = Callable[[Request], int | None]
"""Queues a request and returns its job number, or None while another is waiting."""


def bus_error(name: str, message: str) -> Exception:
    # pydbus sends a class name that has dots in it as the error's name.
    error: Exception = type(f"{NAME}.Error.{name}", (Exception,), {})(message)
    return error


def properties_of(status: Status) -> dict[str, Any]:
    return {
        "State": status.state,
        "ExitCode": status.exit_code,
        "Error": status.error,
        "Phases": [(it.name, it.state, it.seconds, it.detail) for it in status.phases],
        "Gpus": [
            (
                *(gpu[key] for key in ("index", "name", "uuid", "mig_mode")),
                [
                    (it["profile"], it["start"], it["size"], it["uuid"] or "")
                    for it in gpu["instances"]
                ],
            )
            for gpu in status.gpus
        ],
    }


class AgentObject:
    dbus = files("aks_node_agent.daemon").joinpath(f"{NAME}.xml").read_text()

    PropertiesChanged = signal()
    PhaseChanged = signal()
    ApplyFinished = signal()

    def __init__(self, status: Status, submit: Submit) -> None:
        self._status = status
        self._submit = submit
        vars(self).update(properties_of(status))

    def show(self, status: Status) -> None:
        before, self._status = self._status, status
        old = properties_of(before)
        changed = {name: it for name, it in properties_of(status).items() if it != old[name]}
        vars(self).update(changed)
        states = {phase.name: phase.state for phase in before.phases}
        for phase in status.phases:
            if phase.state != states.get(phase.name, "pending"):
                self.PhaseChanged(phase.name, phase.state, phase.detail)
        if changed:
            self.PropertiesChanged(NAME, changed, [])

    def GetStatus(self) -> str:  # noqa: N802
        return json.dumps(self._status.as_json())

    def Apply(self, payload: str, options: dict[str, Any], dbus_context: Any) -> int:  # noqa: N802
        # The bus policy says the same, but a broader one may be installed beside it.
        if dbus_context.bus.dbus.GetConnectionUnixUser(dbus_context.sender, timeout=5) != 0:
            raise bus_error("AccessDenied", "Only root may apply a payload.")
        for name, value in options.items():
            if type(value) is not _OPTIONS.get(name):
                raise bus_error("InvalidArgs", "The options are mig_layout (s) and force (b).")
        layout = options.get("mig_layout", "")
        job = self._submit(
            Request(
                Document("D-Bus", payload.encode()) if payload else None,
                tuple(layout.split(",")) if layout else (),
                options.get("force", False),
            )
        )
        if job is None:
            raise bus_error("Busy", "An earlier Apply has not finished.")
        return job
