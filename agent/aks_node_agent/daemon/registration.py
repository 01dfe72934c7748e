"""pydbus's way to put an object on the bus, less a leak of 2 kB for each call that it answers."""

from typing import Any

from gi.repository import Gio
from pydbus.registration import ObjectRegistration, ObjectWrapper

from aks_node_agent.daemon.errands import later


def register(bus: Any, path: str, target: Any) -> Any:
    interfaces = Gio.DBusNodeInfo.new_for_xml(target.dbus).interfaces
    wrapper: Any = _Wrapper
    if without_leak := getattr(bus.con, "register_object_with_closures2", None):  # GLib 2.84
        bus.con.register_object, wrapper = without_leak, ObjectWrapper
    return ObjectRegistration(bus, path, interfaces, wrapper(target, interfaces), own_wrapper=True)


class _Wrapper(ObjectWrapper):  # type: ignore[misc]
    def call_method(self, *arguments: Any) -> None:
        super().call_method(*arguments)
        later(lambda: _release(arguments[-1]))


def _release(invocation: Any) -> None:
    """GLib hands the handler a reference that PyGObject does not know it owns.

    By now only Python's own should be left, as it is where the libraries have been fixed.
    """
    if invocation.__grefcount__ == 2 and hasattr(invocation, "_unref"):
        invocation._unref()
