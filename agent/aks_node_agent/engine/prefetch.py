"""Runs the steps' cache-filling work beside the steps that come before them."""

import contextlib
from collections.abc import Callable, Iterable
from threading import Thread

from aks_node_agent.config.failure import Failure
from aks_node_agent.engine.step import Step
from aks_node_agent.host.machine import Host


class Prefetcher:
    def __init__(self) -> None:
        self._threads: dict[str, Thread] = {}
        self._succeeded: set[str] = set()

    def start(self, host: Host, steps: Iterable[Step]) -> None:
        for step in steps:
            if work := step.prefetch(host):
                # A daemon thread, so that SIGTERM does not wait for a download.
                thread = Thread(target=self._try, args=(step.key, work), name=step.key, daemon=True)
                self._threads[step.key] = thread
                thread.start()

    def wait_for(self, step: Step) -> bool:
        """True if the step's work has succeeded. Its host's deadline bounds the wait."""
        if thread := self._threads.pop(step.key, None):
            thread.join()
        return step.key in self._succeeded

    def _try(self, key: str, work: Callable[[], object]) -> None:
        # The step meets the same fault again in its turn, and reports it with its own code.
        with contextlib.suppress(Failure, OSError):
            work()
            self._succeeded.add(key)
