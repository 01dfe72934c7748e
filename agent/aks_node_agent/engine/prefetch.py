"""The prefetcher, which runs work that only fills a cache on threads, beside the earlier steps."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from threading import Thread

from aks_node_agent.config.failure import Failure
from aks_node_agent.engine.step import Step
from aks_node_agent.host.cancellation import Cancellation, Cancelled
from aks_node_agent.host.clock import Flag
from aks_node_agent.host.machine import Host


class Prefetcher:
    def __init__(self) -> None:
        self._cancellation = Cancellation()
        self._threads: list[Thread] = []
        self._ended: dict[str, Flag] = {}
        self._succeeded: set[str] = set()

    def start(self, host: Host, steps: Iterable[Step]) -> None:
        host = replace(host, cancellation=self._cancellation)
        for step in steps:
            if work := step.prefetch(host):
                ended = self._ended[step.key] = Flag()
                arguments = step.key, work, ended
                # A daemon thread, so that a second Ctrl-C need not wait for it.
                thread = Thread(target=self._try, args=arguments, name=step.key, daemon=True)
                thread.start()
                self._threads.append(thread)

    def is_at_work(self, step: Step) -> bool:
        ended = self._ended.get(step.key)
        return bool(ended and not ended.wait(0))

    def wait_for(self, step: Step) -> bool:
        """Wait for the step's prefetch, up to its host's deadline. Return True if it succeeded."""
        if ended := self._ended.pop(step.key, None):
            # Not `join`: once a signal interrupts that, Python treats the thread as ended.
            ended.wait(None)
        return step.key in self._succeeded

    def close(self) -> None:
        """Cancel the work that is left, and wait for its threads to end."""
        self._cancellation.cancel()
        while self._threads:
            self._threads.pop().join()
        self._ended.clear()

    def _try(self, key: str, work: Callable[[], object], ended: Flag) -> None:
        try:
            # The step hits the same error when it runs, and reports it with its own code.
            with contextlib.suppress(Failure, OSError, Cancelled):
                work()
                self._succeeded.add(key)
        finally:
            ended.set()
