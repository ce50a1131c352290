"""Chooses whether this worker, when it wakes, may preempt the host that woke it."""

from __future__ import annotations

import os
from contextlib import suppress

from yatta._platform import has_linux_extras

_LARGE_BATCH = 8  # a batch of this many tasks switches the worker to SCHED_BATCH


class SchedulingPolicy:
    """Switches between Linux's SCHED_OTHER and SCHED_BATCH, by the size of the batches of tasks.

    A host that sends large batches is the bottleneck, and should keep its core to write the next
    one. A worker under SCHED_BATCH does not preempt it. For a single task latency matters more, and
    the worker may wake on a core that a slow task is using, so it goes back to SCHED_OTHER.
    """

    def __init__(self) -> None:
        # A policy other than the default was someone's choice, and is left alone.
        self._may_change = has_linux_extras() and os.sched_getscheduler(0) == os.SCHED_OTHER
        self._is_batch = False

    def adjust(self, batch_size: int) -> None:
        if self._may_change and (batch_size == 1 if self._is_batch else batch_size >= _LARGE_BATCH):
            self._is_batch = not self._is_batch
            policy = os.SCHED_BATCH if self._is_batch else os.SCHED_OTHER
            with suppress(OSError):
                os.sched_setscheduler(0, policy, os.sched_param(0))
