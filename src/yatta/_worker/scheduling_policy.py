"""Whether waking this worker may take the core from the host that woke it."""

from __future__ import annotations

import os
from contextlib import suppress

from yatta._platform import has_linux_extras

_CROWD = 8


class SchedulingPolicy:
    """A host that sends crowds of tasks is the bottleneck, and should go on to write the next.

    For a lone task the wait matters more, and the core may be one that a slow task holds.
    """

    def __init__(self) -> None:
        self._is_ours = has_linux_extras() and os.sched_getscheduler(0) == os.SCHED_OTHER
        self._deferring = False

    def suit(self, tasks: int) -> None:
        if self._is_ours and (tasks == 1 if self._deferring else tasks >= _CROWD):
            self._deferring = not self._deferring
            policy = os.SCHED_BATCH if self._deferring else os.SCHED_OTHER
            with suppress(OSError):
                os.sched_setscheduler(0, policy, os.sched_param(0))
