"""Work for the bus thread. GLib.idle_add would do, but PyGObject leaks 100 bytes with each."""

import traceback
from collections import deque
from collections.abc import Callable

from gi.repository import GLib

from aks_node_agent.host.clock import Flag

_waiting: deque[Callable[[], object]] = deque()
_bell = Flag()


def later(errand: Callable[[], object]) -> None:
    """From any thread. Errands run in order, ahead of calls that wait on the bus."""
    _waiting.append(errand)
    _bell.set()


def _run(*_details: object) -> bool:
    _bell.clear()
    while _waiting:
        try:
            _waiting.popleft()()
        except Exception:  # GLib would drop this callback, and every later errand with it.
            traceback.print_exc()
    return True


GLib.io_add_watch(_bell.fileno(), GLib.PRIORITY_HIGH, GLib.IOCondition.IN, _run)
