"""Handlers that share one worker."""

import os

from support import jobs
from support.jobs import hold_async, read_in_c_with_the_gil

__all__ = ["hold_async", "read_in_c_with_the_gil", "recurse"]


def _descend(depth):
    return depth and _descend(depth - 1)


def recurse(door, stop_file):
    """Keeps the interpreter busy, making and freeing the memory of its frames."""
    jobs.hold(door)
    while not os.path.exists(stop_file):
        for _ in range(50):
            _descend(600)
