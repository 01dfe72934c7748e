"""SIGTERM ends a run soon, wherever it is. The saved state lets the next start resume."""

import os
import signal
import sys
import time
from threading import Thread

_GRACE_SECONDS = 3


def exit_on_sigterm(status: int = 0) -> None:
    """The run unwinds, which starts the GPU services that it had stopped, or else is cut short."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(status))
    # The handler waits for the main thread to come back from C. This pipe is written at once.
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)

    def cut_short() -> None:
        while signal.SIGTERM not in os.read(reader, 64):
            pass
        time.sleep(_GRACE_SECONDS)
        os._exit(status)

    Thread(target=cut_short, name="sigterm", daemon=True).start()
