"""Says when a queue must keep its jobs in a scratch store, because Django's tests are running."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from django.conf import settings
from django.utils.module_loading import import_string

from yatta.jobs import JobQueue
from yatta.jobs._control import QueueControl, queue_control_of


def needs_scratch_store(queue: QueueControl) -> bool:
    """Only a queue that TASKS names does. One that a test makes for itself is left alone."""
    return any(queue_control_of(each) is queue for each in _queues_of_project())


def _queues_of_project() -> Iterator[JobQueue]:
    # A test that overrides TASKS must not expose the real queue, so each layer beneath counts too.
    layer = settings
    while layer is not None:
        for backend in getattr(layer, "TASKS", {}).values():
            if isinstance(path := backend.get("OPTIONS", {}).get("jobs"), str):
                with suppress(ImportError):  # the backend reports a wrong path
                    if isinstance(found := import_string(path), JobQueue):
                        yield found
        layer = getattr(layer, "default_settings", None)
