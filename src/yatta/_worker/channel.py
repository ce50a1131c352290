"""The worker's ends of its pipes."""

from __future__ import annotations

import os
import pickle
import socket
import sys
import threading
from io import FileIO

from yatta._wire import parcels
from yatta._wire.frames import HEADER, SEAL, Decoder, Frame
from yatta._wire.parcels import Parcel
from yatta._wire.specs import Order

_READ_BYTES = 1 << 16


class Channel:
    def __init__(self, orders: int, replies: int, claims: int, post: int) -> None:
        self.orders = FileIO(orders, "r")
        self._replies = FileIO(replies, "w")
        self._claims = FileIO(claims, "r")
        self._post = socket.socket(fileno=post)  # for the descriptors of parcels
        self._post.setblocking(False)
        self._decoder = Decoder(sys.maxsize)
        self._failure: Exception | None = None
        self._sending = threading.RLock()  # any thread may log, and so may a `__del__` in `send`
        # The host writes one byte for each task that it sends, and takes tasks back by reading
        # them again. A read from a pipe is atomic, so whoever gets the byte owns the task.
        self.claim = self._claims.read

    def receive_first(self) -> bytes:
        """The body of the first frame, and not a byte of the next."""
        length = HEADER.unpack(self._read_exactly(HEADER.size))[2]
        return self._read_exactly(length + len(SEAL))[:length]

    def receive(self) -> list[Frame]:
        """Once this has failed it always does: after a gap, claims would not match orders."""
        if self._failure is not None:
            raise self._failure
        try:
            data = self.orders.read(_READ_BYTES)
            if data == b"":
                raise BrokenPipeError  # the host has gone
            return self._decoder.feed(data) if data else []
        except Exception as error:
            self._failure = error
            raise

    def orders_in(self, body: bytes, parcel_count: int) -> list[Order]:
        orders: list[Order] = pickle.loads(body)
        if parcel_count:
            return [
                (*o[:2], parcels.receive(self._post), *o[3:]) if o[2] is None else o for o in orders
            ]
        return orders

    def send(
        self,
        kind: int,
        body: bytes | Parcel = b"",
        task_id: int = 0,
        at: float = 0.0,
        seconds: float = 0.0,
    ) -> None:
        """Write at once: a reply that was held back would be lost if the next task crashed."""
        with self._sending:
            if type(body) is not bytes:
                body = b"" if body.send(self._post) else bytes(body)  # type: ignore[union-attr]
            frame = b"".join((HEADER.pack(kind, task_id, len(body), at, seconds), body, SEAL))
            written = self._replies.write(frame)
            while written < len(frame):
                written += self._replies.write(memoryview(frame)[written:])

    def close(self) -> None:
        for pipe in (self.orders, self._replies, self._claims, self._post):
            pipe.close()

    def _read_exactly(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            chunk = os.read(self.orders.fileno(), size - len(data))
            if not chunk:
                raise BrokenPipeError
            data += chunk
        return data
