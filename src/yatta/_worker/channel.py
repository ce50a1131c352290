"""The worker's ends of its pipes."""

from __future__ import annotations

import os
import pickle
import socket
import sys
import threading
from io import FileIO

from yatta._wire import shared_buffers
from yatta._wire.frames import HEADER, TRAILER, Decoder, Frame
from yatta._wire.shared_buffers import SharedBuffer
from yatta._wire.specs import Request

_READ_BYTES = 1 << 16


class Channel:
    def __init__(self, requests: int, replies: int, claims: int, descriptor_socket: int) -> None:
        self.requests = FileIO(requests, "r")
        self._replies = FileIO(replies, "w")
        self._claims = FileIO(claims, "r")
        self._descriptor_socket = socket.socket(
            fileno=descriptor_socket
        )  # for the descriptors of parcels
        self._descriptor_socket.setblocking(False)
        self._decoder = Decoder(sys.maxsize)
        self._failure: Exception | None = None
        self._sending = threading.RLock()  # any thread may log, and so may a `__del__` in `send`
        # The host writes one byte for each task that it sends, and takes tasks back by reading
        # them again. A read from a pipe is atomic, so whoever gets the byte owns the task.
        self.claim = self._claims.read

    def receive_first(self) -> bytes:
        """The body of the first frame, and not a byte of the next."""
        length = HEADER.unpack(self._read_exactly(HEADER.size))[2]
        return self._read_exactly(length + len(TRAILER))[:length]

    def receive(self) -> list[Frame]:
        """Once this has failed it always does: after a gap, claims would not match orders."""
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

    def requests_in(self, body: bytes, buffer_count: int) -> list[Request]:
        requests: list[Request] = pickle.loads(body)
        if buffer_count:
            return [
                (*o[:2], shared_buffers.receive(self._descriptor_socket), *o[3:])
                if o[2] is None
                else o
                for o in requests
            ]
        return requests

    def send(
        self,
        kind: int,
        body: bytes | SharedBuffer = b"",
        task_id: int = 0,
        at: float = 0.0,
        seconds: float = 0.0,
    ) -> None:
        """Write at once: a reply that was held back would be lost if the next task crashed."""
        with self._sending:
            if type(body) is not bytes:
                body = b"" if body.send(self._descriptor_socket) else bytes(body)  # type: ignore[union-attr]
            frame = b"".join((HEADER.pack(kind, task_id, len(body), at, seconds), body, TRAILER))
            written = self._replies.write(frame)
            while written < len(frame):
                written += self._replies.write(memoryview(frame)[written:])

    def close(self) -> None:
        for pipe in (self.requests, self._replies, self._claims, self._descriptor_socket):
            pipe.close()

    def _read_exactly(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            chunk = os.read(self.requests.fileno(), size - len(data))
            if not chunk:
                raise BrokenPipeError
            data += chunk
        return data
