"""Sends a one-task worker's replies, several small results at a time. See _wire/journal.py."""

from __future__ import annotations

from marshal import dumps
from typing import Any

from yatta._wire import journal
from yatta._wire.frames import RESULTS
from yatta._wire.journal import VERSION
from yatta._worker.channel import Channel

# Results are sent once the oldest has waited this long, so that the host can work on them while
# the worker goes on with its next tasks.
_MAX_HOLD_S = 250e-6
_START = len(journal.IN_USE)
_FULL_AT = journal.SIZE - 2 * journal.MAX_RESULT_BYTES


class ResultBuffer:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        mapped = channel.open_journal()
        self.has_journal = mapped is not None  # without one, `add` must not be called
        if mapped is not None:
            self._journal = mapped
        self._count = 0
        self._bytes = 0
        self._flush_at = 0.0

    def add(self, task_id: int, began_at: float, seconds: float, result: Any) -> None:
        if not self._count:
            self._flush_at = began_at + _MAX_HOLD_S
        self._bytes += self._journal.write(dumps((task_id, began_at, seconds, result), VERSION))
        self._count += 1
        if began_at + seconds > self._flush_at or self._bytes > _FULL_AT:
            self.flush()

    def flush(self) -> None:
        """This must come before any other reply, which would otherwise overtake these."""
        if self._count:
            self._channel.send(RESULTS, self._journal[_START : _START + self._bytes], self._count)
            self._journal.seek(_START)
            self._count = self._bytes = 0
