"""What the daemon tells systemd: that it is ready, what it is doing, and that it is not stuck."""

import os

from aks_node_agent.host.clock import Clock
from aks_node_agent.host.datagram import send


def notify(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        send("\0" + address[1:] if address.startswith("@") else address, message.encode())


def feed_watchdog() -> None:
    notify("WATCHDOG=1")


def watchdog_interval() -> float | None:
    microseconds = os.environ.get("WATCHDOG_USEC")
    return int(microseconds) / 2e6 if microseconds else None


class FeedingClock(Clock):
    """A run that pauses between tries is alive, even when it has nothing new to say."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    def now(self) -> float:
        return self._clock.now()

    def sleep(self, seconds: float) -> None:
        feed_watchdog()
        self._clock.sleep(seconds)
