"""The worker's ends of its pipes."""

from __future__ import annotations

import mmap
import os
import pickle
import socket
import sys
import threading
from io import FileIO

from yatta._wire import journal, segments, shared_buffers
from yatta._wire.frames import HEADER, SHARE, TRAILER, Decoder, Frame, FrameHeader
from yatta._wire.segments import Segment
from yatta._wire.shared_buffers import SharedBuffer
from yatta._wire.specs import Request

_READ_BYTES = 1 << 16


class Channel:
    """Receives frames from the host and sends frames to it. Any thread may send.

    The arguments are the descriptors that `HostChannel`, in _launch/channel.py, describes.
    """

    def __init__(
        self, requests: int, replies: int, claims: int, descriptor_socket: int, control_file: int
    ) -> None:
        self.control_file = FileIO(control_file, "r+")
        self._journal: mmap.mmap | None = None
        self.requests = FileIO(requests, "r")
        self._replies = FileIO(replies, "w")
        self._claims = FileIO(claims, "r")
        self._descriptor_socket = socket.socket(fileno=descriptor_socket)
        self._descriptor_socket.setblocking(False)
        self._decoder = Decoder(sys.maxsize)
        self._failure: Exception | None = None
        self._segments: dict[int, Segment] = {}
        # Any thread may log. The lock is reentrant because a `__del__` that runs in the middle of
        # `send` may log too.
        self._send_lock = threading.RLock()
        # A worker may start a task only if `claim(1)` returns a byte. The host writes one byte for
        # each task that it sends, and revokes tasks by reading the bytes back. A read from a pipe
        # is atomic, so whoever gets the byte owns the task.
        self.claim = self._claims.read

    def open_journal(self) -> mmap.mmap | None:
        self._journal = journal.create(self.control_file.fileno())
        return self._journal

    def receive_first(self) -> bytes:
        """Read the first frame and return its body, leaving all later frames in the pipe."""
        length = FrameHeader(*HEADER.unpack(self._read_exactly(HEADER.size))).body_length
        return self._read_exactly(length + len(TRAILER))[:length]

    def receive(self) -> list[Frame]:
        """Read once from the request pipe, and return the frames that this completes.

        After one failure, every later call fails too. Requests may have been lost, and the claim
        bytes would then no longer match the requests.
        """
        if self._failure is not None:
            raise self._failure
        try:
            data = self.requests.read(_READ_BYTES)
            if data == b"":
                raise BrokenPipeError  # the host has gone
            return self._decoder.feed(data) if data else []
        except Exception as error:
            self._failure = error
            raise

    def load_requests(self, body: bytes, buffer_count: int) -> list[Request]:
        """Unpickle a RUN frame's requests, and give each its shared buffer if it has one."""
        requests: list[Request] = pickle.loads(body)
        if buffer_count:
            for index, (task_id, target, payload, deadline, attempt, extras) in enumerate(requests):
                if payload is None:
                    payload_buffer = shared_buffers.receive(self._descriptor_socket)
                    requests[index] = task_id, target, payload_buffer, deadline, attempt, extras
                elif extras is not None and (members := extras.members):
                    for place, (argument, is_job) in enumerate(members):
                        if argument is None:
                            members[place] = shared_buffers.receive(self._descriptor_socket), is_job
        return requests

    def update_segments(self, kind: int, segment_id: int, body: bytes) -> None:
        """Handle a SHARE or a RELEASE frame."""
        if kind == SHARE:
            contents = body or shared_buffers.receive(self._descriptor_socket)
            # An inline worker finds the host's own, which it must not keep alive.
            if not (segment := segments.receive(segment_id, contents)).is_own:
                self._segments[segment_id] = segment
        elif segment_id in self._segments:
            self._segments.pop(segment_id).release()

    def send(
        self,
        kind: int,
        body: bytes | SharedBuffer = b"",
        task_id: int = 0,
        at: float = 0.0,
        seconds: float = 0.0,
    ) -> None:
        """Write a frame at once. A buffered reply would be lost if the next task crashed."""
        with self._send_lock:
            if type(body) is not bytes:
                body = b"" if body.send(self._descriptor_socket) else bytes(body)  # type: ignore[union-attr]
            frame = b"".join((HEADER.pack(kind, task_id, len(body), at, seconds), body, TRAILER))
            written = self._replies.write(frame)
            while written < len(frame):
                written += self._replies.write(memoryview(frame)[written:])

    def close(self) -> None:
        for pipe in (self.requests, self._replies, self._claims, self._descriptor_socket):
            pipe.close()
        self.control_file.close()
        if self._journal is not None:
            self._journal.close()

    def _read_exactly(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            chunk = os.read(self.requests.fileno(), size - len(data))
            if not chunk:
                raise BrokenPipeError
            data += chunk
        return data
