"""Lends `multiprocessing`'s resource tracker to workers. _worker/identity.py is the other side.

A worker would otherwise start its own, which unlinks every `SharedMemory` that the worker has
opened as soon as the worker exits.
"""

from __future__ import annotations

import atexit
import sys
from typing import Any

from yatta._launch import pipes
from yatta._wire.specs import Inheritance


def add_to(inheritance: Inheritance) -> Inheritance:
    """Add the host's tracker, if it has one by now."""
    descriptor = getattr(_tracker(), "_fd", None)
    if descriptor is None:
        return inheritance
    descriptors = (*inheritance.descriptors, descriptor)
    return inheritance._replace(descriptors=descriptors, resource_tracker=descriptor)


def _tracker() -> Any:
    return getattr(sys.modules.get("multiprocessing.resource_tracker"), "_resource_tracker", None)


@atexit.register
def _exit_without_waiting_for_tracker() -> None:
    """Newer Pythons wait for the tracker as they exit, if they know its pid.

    The tracker waits for the workers, and those of a runtime that was never shut down wait for the
    host to exit, so none of them would ever end.
    """
    if (tracker := _tracker()) and pipes.has_open_parent_death_pipe():
        vars(tracker).update(_pid=None)
