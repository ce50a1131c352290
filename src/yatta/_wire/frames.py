"""Frames, the messages between a host and a worker: a header, a body and a fixed trailer.

A task's id is in the header, outside any pickle, so a body that fails to load costs only that task.

To add a kind of frame:

1. Give it a constant below, and add that to `KINDS_TO_WORKER` or `KINDS_FROM_WORKER`. The decoder
   rejects every other kind.
2. Send it. The host does so in runtime/_run/link.py, and a worker with `Channel.send`.
3. Handle it: in runtime/_run/link.py if it comes from a worker, and in _worker/base.py if it goes
   to one. If the two kinds of worker treat it differently, use serial.py and multitask.py there.
"""

from __future__ import annotations

import signal
from struct import Struct
from typing import Final, NamedTuple

# From the host to a worker. Each comment says what the body holds.
HELLO: Final = 1  # a pickled WorkerSpec; this is always the first frame
RUN: Final = 2  # a pickled list of Request; the task id field counts their shared buffers
PING: Final = 3  # empty; the worker answers with PONG
MOUNT: Final = 4  # a pickled MountRequest
UNMOUNT: Final = 5  # the graph id
CANCEL: Final = 6  # empty; only for a many-task worker, which reads frames while it works
STOP: Final = 7  # empty; the worker runs its teardown hooks and exits
LEVELS: Final = 8  # the pickled levels of the host's loggers
DJANGO_TESTS: Final = 29  # the host is running them; see _django_tests.py
CREDIT: Final = 9  # how many bytes of items a stream's reader has taken; empty if it has left
PINS: Final = 19  # a pickled list of ModuleCode, to be imported in place of what is on disk
# In these two, the task id field holds the id of a segment: the memory behind a `Shared`.
SHARE: Final = 26  # its contents; empty if it was sent as a shared buffer
RELEASE: Final = 27  # empty
KINDS_TO_WORKER = frozenset({
    HELLO, RUN, PING, MOUNT, UNMOUNT, CANCEL, STOP, LEVELS, CREDIT, PINS, SHARE, RELEASE,
    DJANGO_TESTS,
})  # fmt: skip

# From a worker to the host.
RESULT: Final = 10  # the packed result; empty if it was sent as a shared buffer
RAISED: Final = 11  # a packed exception
ITEM: Final = 12  # a stream's item, packed like a result, or a batch's outcomes (chunks.py)
PROGRESS: Final = 13  # the pickled arguments of `on_progress`
LOG: Final = 14  # the pickled fields of a log record
PONG: Final = 15  # empty
MOUNTED: Final = 16  # a pickled dict of handlers to BatchOptions or None; it answers UNMOUNT too
MOUNT_FAILED: Final = 17  # a packed exception
OVER_MEMORY_LIMIT: Final = 18  # empty; the worker has passed `max_worker_memory_mb`
IMPORT_BEGAN: Final = 20  # empty; a task is importing a module, and cannot be stopped meanwhile
IMPORT_ENDED: Final = 21  # empty
MODULE_CODE: Final = 22  # a pickled ModuleCode; the task id is 0 if a mount imported the module
RESULTS: Final = 23  # entries from the journal; the task id field counts them
STACKS: Final = 25  # JSON: see _wire/stacks.py
JOB_WAIT: Final = 28  # not empty when a task has long been waiting for a job; empty when it stops
KINDS_FROM_WORKER = frozenset({
    RESULT, RAISED, ITEM, PROGRESS, LOG, PONG, MOUNTED, MOUNT_FAILED, OVER_MEMORY_LIMIT,
    IMPORT_BEGAN, IMPORT_ENDED, MODULE_CODE, RESULTS, STACKS, JOB_WAIT,
})  # fmt: skip

KINDS = KINDS_TO_WORKER | KINDS_FROM_WORKER

# Flow control for streams: a generator pauses once it is this many bytes ahead of its reader.
STREAM_WINDOW_BYTES = 1 << 20
# Every item counts as at least this many bytes. Otherwise a generator of tiny items would run
# thousands of steps that nobody asked for.
MIN_ITEM_BYTES = 1 << 12

# The signals that ask a worker to interrupt its task, and to dump its stack. Both are ignored by
# default, so they are harmless to a worker that has not yet installed its handlers.
INTERRUPT_SIGNAL = signal.SIGURG
STACK_SIGNAL = signal.SIGWINCH
# Each worker shares a control file with the host. It starts with this field, the id of the task
# that INTERRUPT_SIGNAL is meant for. The id of the thread that reports live stacks follows, then
# the journal, and then the worker's stack dumps.
INTERRUPT_TARGET = Struct("<Q")
STACK_THREAD = Struct("<Q")

# What the fork server reports to the host: (FORKED, pid or minus errno, whether `memfd_create` is
# allowed) after each request to fork, and (EXITED, pid, wait status) when a worker ends. These are
# not frames.
FORK_SERVER_EVENT = Struct("<Bii")
FORKED: Final = 1
EXITED: Final = 2

HEADER = Struct("<BQQdd")  # FrameHeader names the fields
# Every frame ends with these bytes. Without them, a frame that was cut short would take the start
# of the next frame for the rest of its own body.
TRAILER = b"\xf7\xc1\xa5\xfd"
# How far a body may exceed `max_payload_bytes`, to leave room for tracebacks and names.
SLACK_BYTES = 1 << 20

# A decoded frame: (kind, task_id, at, seconds, body), with the meanings that FrameHeader gives.
# It is a plain tuple because one is built for every task.
Frame = tuple[int, int, float, float, bytes]


class FrameHeader(NamedTuple):
    """The fields of `HEADER` by name, for code that is off the per-task path.

    In a task's reply, `at` is when the task began, on the host's monotonic clock, and `seconds` is
    how long it ran. In a RUN frame, `at` is the clock skew: how far the worker's monotonic clock is
    ahead of the host's.
    """

    kind: int
    task_id: int
    body_length: int
    at: float
    seconds: float


class ProtocolError(Exception):
    """The byte stream holds a malformed frame, so nothing after it can be trusted."""


def encode(
    kind: int, body: bytes = b"", task_id: int = 0, at: float = 0.0, seconds: float = 0.0
) -> bytes:
    return b"".join((HEADER.pack(kind, task_id, len(body), at, seconds), body, TRAILER))


def kind_of(encoded: bytes) -> int:
    """The kind of an encoded frame, which is its first byte."""
    return encoded[0]


def with_clock_skew(encoded: bytes, skew_s: float) -> bytes:
    """A copy of an encoded RUN frame, for a worker whose clock is this far ahead of the host's."""
    kind, buffer_count, length, _, _ = HEADER.unpack_from(encoded)
    return HEADER.pack(kind, buffer_count, length, skew_s, 0) + memoryview(encoded)[HEADER.size :]


class Decoder:
    """Turns a byte stream, split anywhere, into frames, in time linear in its length."""

    def __init__(self, max_body_bytes: int) -> None:
        self._max_body_bytes = max_body_bytes
        self._chunks: list[bytes] = []  # the start of a frame that is not yet complete
        self._missing = 0  # how many more bytes it needs before it is worth parsing again
        self.error: ProtocolError | None = None

    def feed(self, data: bytes) -> list[Frame]:
        """Return the frames that `data` completes.

        A malformed frame sets `error`. The frames before it are still good, and are returned.
        """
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
                if kind not in KINDS or length > self._max_body_bytes or not sane:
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
