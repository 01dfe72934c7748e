"""What the daemon tells systemd: that it is ready, what it is doing, and that it is not stuck."""

import os
from dataclasses import replace

from aks_node_agent.host.clock import Clock
from aks_node_agent.host.commands import Command, Result
from aks_node_agent.host.datagram import send
from aks_node_agent.host.machine import Host


def notify(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        send("\0" + address[1:] if address.startswith("@") else address, message.encode())


def feed_watchdog() -> None:
    notify("WATCHDOG=1")


def watchdog_interval() -> float | None:
    microseconds = os.environ.get("WATCHDOG_USEC")
    return int(microseconds) / 2e6 if microseconds else None


def feeding(host: Host) -> Host:
    """A run that starts a command or pauses between tries is alive, even with nothing to say."""

    def run(command: Command) -> Result:
        feed_watchdog()
        return host.runner(command)

    return replace(host, runner=run, clock=_FeedingClock(host.clock))


class _FeedingClock(Clock):
    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    def now(self) -> float:
        return self._clock.now()

    def sleep(self, seconds: float) -> None:
        feed_watchdog()
        self._clock.sleep(seconds)
