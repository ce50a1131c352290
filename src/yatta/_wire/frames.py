"""Frames: a header, a body and a seal. A task's id is in the header, outside any pickle."""

from __future__ import annotations

import signal
from struct import Struct
from typing import Final

# Orders, from the host.
HELLO: Final = 1  # a pickled WorkerSpec; always the first
RUN: Final = 2  # a pickled list of Order; in place of a task id, how many have parcels
PING: Final = 3
MOUNT: Final = 4  # a pickled MountSpec
UNMOUNT: Final = 5  # the graph id
CANCEL: Final = 6  # for a many-task worker, which reads its orders while it works
STOP: Final = 7
LEVELS: Final = 8  # the pickled levels of the host's loggers
CREDIT: Final = 9  # a stream's reader has taken this weight of items; empty if it has left
# Replies, from the worker.
RESULT: Final = 10  # the packed result; empty if it came as a parcel
RAISED: Final = 11  # a packed exception
ITEM: Final = 12  # of a stream, packed like a result
PROGRESS: Final = 13  # the pickled arguments of `on_progress`
LOG: Final = 14  # the pickled fields of a log record
PONG: Final = 15
MOUNTED: Final = 16  # the pickled names of the handlers; also the answer to UNMOUNT
MOUNT_FAILED: Final = 17  # a packed exception
OVER_MEMORY_LIMIT: Final = 18  # it has passed `max_worker_memory_mb`
_KINDS = frozenset(range(HELLO, OVER_MEMORY_LIMIT + 1))

# A stream may be this far ahead of its reader. Even a tiny item weighs something, so that a
# generator does not run thousands of steps that nobody asked for.
STREAM_WINDOW_BYTES = 1 << 20
LIGHTEST_ITEM_BYTES = 1 << 12

# Both are ignored by default, so they are harmless to a worker that has not yet booted.
INTERRUPT_SIGNAL = signal.SIGURG
STACK_SIGNAL = signal.SIGWINCH
# A worker's notebook is a file that it shares with the host. It starts with the id of the task
# that INTERRUPT_SIGNAL is meant for, and stack dumps follow.
INTERRUPT_TARGET = Struct("<Q")

# The template's news: (FORKED, pid or minus errno, 0), or (EXITED, pid, wait status).
FORK_SERVER_EVENT = Struct("<Bii")
FORKED: Final = 1
EXITED: Final = 2

# The kind, the task's id, the length of the body, a moment and a duration. In a reply those two are
# when the task began and how long it ran. Every moment is on the host's monotonic clock, and a RUN
# has, in place of one, how far ahead of that clock the worker's own is.
HEADER = Struct("<BQQdd")
# Without it, a frame that was cut short would take the start of the next for its own end.
TRAILER = b"\xf7\xc1\xa5\xfd"
SLACK_BYTES = 1 << 20  # what a frame may take beyond `max_payload_bytes`: tracebacks, names

Frame = tuple[int, int, float, float, bytes]  # kind, task id, moment, duration, body


class ProtocolError(Exception):
    """The stream cannot be trusted from here on."""


def encode(
    kind: int, body: bytes = b"", task_id: int = 0, at: float = 0.0, seconds: float = 0.0
) -> bytes:
    return b"".join((HEADER.pack(kind, task_id, len(body), at, seconds), body, TRAILER))


class Decoder:
    """Turns a byte stream, split anywhere, into frames, in time linear in its length."""

    def __init__(self, max_body_bytes: int) -> None:
        self._max_body_bytes = max_body_bytes
        self._chunks: list[bytes] = []
        self._missing = 0
        self.error: ProtocolError | None = None  # the frames before it are still good

    def feed(self, data: bytes) -> list[Frame]:
        frames: list[Frame] = []
        if self.error is not None:
            return frames
        if self._chunks:
            self._chunks.append(data)
            self._missing -= len(data)
            if self._missing > 0:
                return frames
            data = b"".join(self._chunks)
            self._chunks.clear()

        unpack, header_size, size, start = HEADER.unpack_from, HEADER.size, len(data), 0
        trailer_size = len(TRAILER)
        while start < size:
            end = body = start + header_size
            if body <= size:
                kind, task_id, length, at, seconds = unpack(data, start)
                sane = 0.0 <= seconds < 1e9 and -1e11 < at < 1e11
                if kind not in _KINDS or length > self._max_body_bytes or not sane:
                    self.error = ProtocolError(f"a bad frame (kind {kind}, {length} bytes)")
                    break
                end += length + trailer_size
            if end > size:
                self._chunks.append(data[start:])
                self._missing = end - size
                break
            trailer = end - trailer_size
            if data[trailer:end] != TRAILER:
                self.error = ProtocolError(f"a frame that was cut short or overrun (kind {kind})")
                break
            frames.append((kind, task_id, at, seconds, data[body:trailer]))
            start = end
        return frames
