"""Recovers results from a worker's journal (see _wire/journal.py), when no frame has brought them.

The worker stores into the journal with no fence, so on ARM nothing there can be trusted by itself.
The pipes supply the order, because the kernel locks a pipe for each operation on it:

- The worker stores a result before it claims the next task. So once the claims pipe shows a task
  as claimed, the results of all earlier tasks are complete and visible.
- The worker overwrites entries only after it has written them to the reply pipe. So a copy is good
  if, after it was made, that pipe turns out to hold no new reply.
"""

from __future__ import annotations

import fcntl
import os
import sys
import termios
from asyncio import AbstractEventLoop, TimerHandle
from collections.abc import Callable
from io import FileIO

from yatta._wire import journal
from yatta._wire.frames import RAISED, RESULT, RESULTS, Frame

_CHECK_EVERY_S = 0.001  # a result waits for between one and two of these, at most
_REPLIES = frozenset({RESULT, RAISED, RESULTS})


class JournalReader:
    """`drain` must deliver what the reply pipe holds, and `deliver` takes recovered frames."""

    def __init__(
        self,
        loop: AbstractEventLoop,
        control_file: FileIO,
        unclaimed: FileIO,
        drain: Callable[[], None],
        deliver: Callable[[list[Frame]], None],
    ) -> None:
        self.unanswered = 0  # tasks that were sent, and neither revoked nor answered in a frame
        self._loop = loop
        self._control_file = control_file
        self._unclaimed = unclaimed
        self._drain = drain
        self._deliver = deliver
        self._replies = 0  # frames, so far
        self._recovered = 0  # of the entries that are in the journal now
        self._is_kept: bool | None = None
        self._timer: TimerHandle | None = None

    def on_sent(self, tasks: int) -> None:
        self.unanswered += tasks
        if tasks > 1 and self._timer is None and self._has_journal():
            self._timer = self._loop.call_later(_CHECK_EVERY_S, self._check, self._replies)

    def on_frames(self, received: list[Frame]) -> None:
        for kind, count, _, _, _ in received:
            if kind in _REPLIES:
                self.unanswered -= count if kind == RESULTS else 1
                self._replies += 1
                self._recovered = 0

    def recover(self) -> None:
        """Deliver the results that wait in the journal. Their frame may still bring them again."""
        if self.unanswered < 2 or not self._is_kept:
            return
        ended = self.unanswered - self._count_unclaimed() - 1
        if ended > self._recovered:
            replies = self._replies
            entries = os.pread(self._control_file.fileno(), journal.SIZE - 1, journal.OFFSET + 1)
            self._drain()
            if replies == self._replies:
                self._recovered = ended
                self._deliver([(RESULTS, ended, 0.0, 0.0, entries)])

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._is_kept = False

    def _check(self, replies_before: int) -> None:
        self._timer = None
        if self.unanswered < 2:
            return
        # Once every task is claimed, one recovery finds all that the last one can hold up.
        is_final = self._replies == replies_before and not self._count_unclaimed()
        if self._replies == replies_before:
            self.recover()
        if self._timer is None and not (is_final and self._replies == replies_before):
            self._timer = self._loop.call_later(_CHECK_EVERY_S, self._check, self._replies)

    def _has_journal(self) -> bool:
        if self._is_kept is None:
            flag = os.pread(self._control_file.fileno(), 1, journal.OFFSET)
            self._is_kept = flag == journal.IN_USE
        return self._is_kept

    def _count_unclaimed(self) -> int:
        return int.from_bytes(
            fcntl.ioctl(self._unclaimed, termios.FIONREAD, bytes(4)), sys.byteorder
        )
