"""The child's main loop: pickled requests on standard input, each answered from its own thread."""

import functools
import os
import pickle
import sys
import threading

import pynvml

from aks_node_agent.host.nvml import driver
from aks_node_agent.host.nvml.model import Status


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # the library prints some of its complaints
    initialising, answering = threading.Lock(), threading.Lock()
    initialise = functools.cache(pynvml.nvmlInit)

    def perform(function: str, arguments: tuple[object, ...]) -> object:
        with initialising:
            initialise()
            if function == "shut_down":
                initialise.cache_clear()
        return getattr(driver, function)(*arguments)

    def answer(ticket: int, function: str, arguments: tuple[object, ...]) -> None:
        try:
            status, value = 0, perform(function, arguments)
        except pynvml.NVMLError as error:
            status, value = error.value, f"{error} (NVML error {error.value})"
        except Exception as error:
            status, value = Status.UNKNOWN, repr(error)
        with answering:
            pickle.dump((ticket, status, value), answers)
            answers.flush()

    try:
        while True:
            threading.Thread(target=answer, args=pickle.load(sys.stdin.buffer)).start()
    finally:
        # The pipe closes when the parent ends, however it does. Hung calls must not delay ours.
        os._exit(0)
