"""Waits for a pipe without sleeping, when what is awaited should come within microseconds.

To be woken by the kernel costs several times as much as a whole trivial call.
"""

from __future__ import annotations

import os
import select
from time import monotonic

from yatta._threads import green

POLL_S = 300e-6  # the longest that one wait polls
# A round trip in which both sides sleep can take this long, and would be short if they polled.
BACK_TO_BACK_S = 0.001
_LOST_CORE_S = 0.001
_PAUSE_FACTOR = 100
_MAX_MISSES = 8  # each wait in a row that finds nothing doubles the pause before the next


class BusyPoll:
    def __init__(self, descriptor: int) -> None:
        self._poll = green.unpatched(select).poll()
        self._poll.register(descriptor, select.POLLIN)
        self._paused_until = 0.0
        self._misses = 0

    def wait(self, now: float) -> bool:
        """Say whether the pipe became readable. Any other process that wants the core gets it."""
        if now < self._paused_until:
            return False
        poll, began = self._poll.poll, now
        while not (is_readable := bool(poll(0))) and now - began < POLL_S:
            os.sched_yield()
            now = monotonic()
        if now - began > _LOST_CORE_S:
            # The core has other work. A sleeper would have been let back in as soon as it woke.
            self._paused_until = now + min(_PAUSE_FACTOR * (now - began), 1.0)
        elif is_readable:
            self._misses //= 2
        else:
            self._paused_until = now + POLL_S * 2**self._misses
            self._misses = min(self._misses + 1, _MAX_MISSES)
        return is_readable
