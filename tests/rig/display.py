"""What scripts/demo and scripts/vm have in common on a terminal."""

import signal
import sys
from contextlib import contextmanager

from tests.rig.support import RigError, say

INTERRUPTED = 130


@contextmanager
def tidy_exit():
    """One line in place of a traceback, and the same clean-up for every signal as for Ctrl-C."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except RigError as error:
        sys.exit(f"Error: {error}")


def follow_agent(node):
    """Start the agent, show each phase as it ends, and return the final status."""
    shown = set()

    def show_new_phases(status):
        for phase in status["phases"]:
            if phase["state"] not in ("pending", "running") and phase["name"] not in shown:
                shown.add(phase["name"])
                seconds = f"{phase['seconds'] or 0:5.1f} s"
                say(f"  {phase['name']:15}{phase['state']:8}{seconds}  {phase['detail'] or ''}")

    say("systemctl start aks-node-agent ...")
    node.start_agent()
    return node.wait(watch=show_new_phases)
