"""Chooses whether this worker, when it wakes, may preempt the host that woke it."""

from __future__ import annotations

import os
from contextlib import suppress

from yatta._platform import has_batch_scheduling, is_safe, seccomp_filters

_LARGE_BATCH = 8  # a batch of this many tasks switches the worker to SCHED_BATCH

# The seccomp filters under which the policy is known to be safe to change. None if it is not.
_safe_filters: list[bytes] | None = None


def probe() -> None:
    """In the fork server: find out whether its workers may change their policy."""
    global _safe_filters
    if has_batch_scheduling() and is_safe(_keep_default_policy) and _keep_default_policy():
        _safe_filters = seccomp_filters()


def _keep_default_policy() -> bool:
    """Make both system calls, to no effect. Return whether they work and the policy is the default.

    Any other policy was someone's choice, and is left alone.
    """
    with suppress(OSError):  # musl does not implement them
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
            return True
    return False


class SchedulingPolicy:
    """Switches between Linux's SCHED_OTHER and SCHED_BATCH, by the size of the batches of tasks.

    A host that sends large batches is the bottleneck, and should keep its core to write the next
    one. A worker under SCHED_BATCH does not preempt it. For a single task latency matters more, and
    the worker may wake on a core that a slow task is using, so it goes back to SCHED_OTHER.
    """

    def __init__(self) -> None:
        self._may_change = _safe_filters is not None
        self._is_batch = False

    def adjust(self, batch_size: int) -> None:
        if self._may_change and (batch_size == 1 if self._is_batch else batch_size >= _LARGE_BATCH):
            self._is_batch = not self._is_batch
            # The app may have added a filter since the probe, to sandbox its handlers.
            self._may_change = seccomp_filters() == _safe_filters
            if self._may_change:
                policy = os.SCHED_BATCH if self._is_batch else os.SCHED_OTHER
                with suppress(OSError):
                    os.sched_setscheduler(0, policy, os.sched_param(0))
