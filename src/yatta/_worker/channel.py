"""The worker's end of its channel to the host."""

from __future__ import annotations

import socket
import sys
import threading
from collections import deque
from io import FileIO

from yatta._clock import monotonic
from yatta._wire import ring, segments, shared_buffers
from yatta._wire.frames import EXTRAS, MEMBER, RELEASE, SHARE, TARGET
from yatta._wire.framing import Decoder, Frame, encode
from yatta._wire.ring import BACK_TO_BACK_S, RingReader, RingWriter
from yatta._wire.segments import Segment
from yatta._wire.shared_buffers import SharedBuffer
from yatta._wire.specs import Extras, Member, Request, Target
from yatta._wire.values import Packed, unpack


class Channel:
    """Receives frames from the host and sends frames to it. Any thread may send.

    The arguments are the descriptors that `HostChannel`, in _launch/channel.py, describes.
    """

    def __init__(
        self, requests: int, replies: int, rings: int, descriptor_socket: int, control_file: int
    ) -> None:
        self.control_file = FileIO(control_file, "r+")
        self.request_socket, self._reply_socket = FileIO(requests), FileIO(replies)
        with FileIO(rings):
            self._requests = RingReader(rings, ring.REQUESTS, requests)
            self._replies = RingWriter(rings, ring.REPLIES, replies)
        self._descriptor_socket = socket.socket(fileno=descriptor_socket)
        self._descriptor_socket.setblocking(False)
        self._decoder = Decoder(sys.maxsize)
        self.inbox: deque[Frame] = deque()  # frames that have been read, and not yet handled
        self._failure: Exception | None = None
        self._is_back_to_back = False  # whether the last request came right after the last reply
        self._segments: dict[int, Segment] = {}
        # What earlier frames have said of the next request.
        self._target: Target = "", "", None
        self._attempt = 1
        self._extras: Extras | None = None
        # These are reentrant because a `__del__` or a signal handler may log in the middle of one.
        self._room_lock, self._buffer_lock = threading.RLock(), threading.RLock()

    def next_frame(self) -> Frame:
        """Wait for a frame. While calls come back to back, poll before sleeping."""
        if not self.inbox:
            idle_since = monotonic()
            if self._is_back_to_back:
                self._requests.poll()
            self.await_frames()
            self._is_back_to_back = monotonic() - idle_since < BACK_TO_BACK_S
        return self.inbox.popleft()

    def await_frames(self) -> None:
        """Sleep until more frames are in the inbox."""
        while not self.receive():
            self._requests.wait()

    def on_readable(self) -> None:
        """For a loop that watches `request_socket`. Call it once unprompted, to begin."""
        if not self._requests.clear_wake_ups():
            raise BrokenPipeError  # the host has gone
        self._requests.ask_to_wake()
        self.receive()

    def receive(self) -> bool:
        """Put what has arrived in the inbox, without waiting. Says whether there was a frame.

        After one failure, every later call fails too. Requests may have been lost, and the claims
        would then no longer match the requests.
        """
        if self._failure is not None:
            raise self._failure
        try:
            frames = self._decoder.feed(self._requests.read())
            if self._decoder.error is not None:
                raise ValueError(f"The host sent {self._decoder.error}.")
            self.inbox.extend(frames)
        except Exception as error:
            self._failure = error
            raise
        return bool(frames)

    def claim(self) -> bool:
        """Ask once for each request, in order. False means that the host has revoked it."""
        return self._requests.claim()

    def absorb(self, frame: Frame) -> bool:
        """Handle a frame that only prepares for later requests, and say whether it was one."""
        if frame.kind == TARGET:
            self._target = unpack(frame.body)
        elif frame.kind == EXTRAS:
            fields = unpack(frame.body)
            self._attempt, self._extras = frame.task_id, fields and tuple.__new__(Extras, fields)
        elif frame.kind == MEMBER:
            assert self._extras is not None
            assert self._extras.members is not None
            member: Member = self._contents(frame), bool(frame.task_id)
            self._extras.members.append(member)
        elif frame.kind == SHARE:
            # An inline worker finds the host's own, which it must not keep alive.
            if not (segment := segments.receive(frame.task_id, self._contents(frame))).is_own:
                self._segments[frame.task_id] = segment
        elif frame.kind == RELEASE:
            if frame.task_id in self._segments:
                self._segments.pop(frame.task_id).release()
        else:
            return False
        return True

    def request_for(self, frame: Frame) -> Request:
        """Take each RUN frame in turn, even one that has been revoked, as it may own a buffer."""
        attempt, extras = self._attempt, self._extras
        self._attempt, self._extras = 1, None
        return frame.task_id, self._target, self._contents(frame), frame.at or None, attempt, extras

    def send(
        self,
        kind: int,
        body: bytes | SharedBuffer = b"",
        task_id: int = 0,
        at: float = 0.0,
        seconds: float = 0.0,
    ) -> None:
        """Write a frame at once. A buffered reply would be lost if the next task crashed."""
        if isinstance(body, bytes):
            if not self._replies.write(encode(kind, body, task_id, at, seconds)):
                self._flush()
        else:
            with self._buffer_lock:  # descriptors and their frames must keep the same order
                contents = b"" if body.send(self._descriptor_socket) else bytes(body)
                self.send(kind, contents, task_id, at, seconds)

    def close(self) -> None:
        self._requests.close()
        self._replies.close()
        for each in (self.request_socket, self._reply_socket, self._descriptor_socket):
            each.close()
        self.control_file.close()

    def _contents(self, frame: Frame) -> Packed:
        return frame.body or shared_buffers.receive(self._descriptor_socket)

    def _flush(self) -> None:
        with self._room_lock:  # a wake-up reaches only one thread
            while not self._replies.flush():
                self._replies.wait()
