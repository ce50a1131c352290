"""Handlers that share one worker."""

import gc
import os
import threading

from support import jobs
from support.jobs import hold, hold_async, read_in_c_with_the_gil, spin

__all__ = ["hold", "hold_async", "litter", "read_in_c_with_the_gil", "recurse", "spin"]


def _descend(depth):
    return depth and _descend(depth - 1)


def recurse(door, stop_file):
    """Keeps the interpreter busy, making and freeing the memory of its frames."""
    jobs.hold(door)
    while not os.path.exists(stop_file):
        for _ in range(50):
            _descend(600)


def litter():
    """From now on, any allocation may start a collection that frees a `threading.local`."""

    def leave_garbage(phase, _):
        if phase == "start":
            cycle = [threading.local()]
            cycle.append(cycle)

    gc.callbacks.append(leave_garbage)
    gc.set_threshold(1, 10**9, 10**9)
