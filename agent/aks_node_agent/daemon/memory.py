"""A run's memory goes back to the kernel, since the daemon then idles for the life of the node."""

import ctypes
import gc


def give_back() -> None:
    gc.collect()
    # glibc keeps what is freed, in an arena for each thread that has made a request.
    ctypes.CDLL(None).malloc_trim(0)
