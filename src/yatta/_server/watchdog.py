"""Finds the clients that keep the server waiting: for a body, or to take what was written.

Time counts against a client only while the server waits for it. So a long poll, a quiet stream and
an idle WebSocket are never timed. The connections are sampled, so a request pays for no timer.
"""

from __future__ import annotations

import asyncio
from dataclasses import dataclass
from math import inf
from typing import Any
from weakref import WeakKeyDictionary

from yatta._server import traffic
from yatta._server.config import ServeConfig
from yatta._server.connection import HttpConnection

# A client trickles once it has stayed below this rate for this long.
_TRICKLE_BYTES_PER_S = 500
_TRICKLE_S = 5.0

_INTERVAL_S = 1.0
_MIN_INTERVAL_S = 0.01
# With very many connections, samples are further apart, so that they take little of the loop.
_INTERVAL_PER_CONNECTION_S = 0.0001
_SAMPLES_PER_TURN = 256


@dataclass(slots=True)
class Transfer:
    """One direction of a connection, for as long as the server is waiting for the client."""

    # As of the last sample: the bytes moved in all, and those that waited to be taken.
    total_bytes: int
    unsent_bytes: int = 0
    stalled_s: float = 0.0
    # The time since the client last kept up with the trickle rate, and what it has moved since.
    slow_s: float = 0.0
    slow_bytes: int = 0

    def advance(self, total_bytes: int, elapsed_s: float) -> None:
        moved = total_bytes - self.total_bytes
        self.total_bytes = total_bytes
        self.stalled_s = 0.0 if moved else self.stalled_s + elapsed_s
        self.slow_s += elapsed_s
        self.slow_bytes += moved
        # A client that took all there was is not slow, however little that was.
        if 0 < self.unsent_bytes <= moved or self.slow_bytes >= _TRICKLE_BYTES_PER_S * self.slow_s:
            self.slow_s, self.slow_bytes = 0.0, 0


class Watchdog:
    """Enforces the body and send timeouts, and knows which clients trickle."""

    def __init__(self, connections: set[Any], limits: ServeConfig) -> None:
        self._connections = connections
        self._body_timeout_s = limits.body_timeout_ms / 1000 or inf
        self._send_timeout_s = limits.send_timeout_ms / 1000 or inf
        self._uploads: WeakKeyDictionary[Any, Transfer] = WeakKeyDictionary()
        self._downloads: WeakKeyDictionary[Any, Transfer] = WeakKeyDictionary()

    async def run(self) -> None:
        """Sample until cancelled.

        Only the time asleep is counted, so that no client is blamed for a blocked event loop.
        """
        usual_s = min(_INTERVAL_S, self._body_timeout_s / 4, self._send_timeout_s / 4)
        while True:
            crowded_s = len(self._connections) * _INTERVAL_PER_CONNECTION_S
            await asyncio.sleep(interval_s := max(usual_s, crowded_s, _MIN_INTERVAL_S))
            await self._sample(interval_s)

    def drop_slowest(self, count: int) -> None:
        """Close up to `count` of the connections whose clients trickle, the slowest first."""
        trickling = [
            (transfer.slow_bytes / transfer.slow_s, -transfer.slow_s, transfers, connection)
            for transfers in (self._uploads, self._downloads)
            for connection, transfer in transfers.items()
            if transfer.slow_s >= _TRICKLE_S and connection in self._connections
        ]
        for *_, transfers, connection in sorted(trickling, key=lambda each: each[:2])[:count]:
            del transfers[connection]
            # The client may have caught up since it was sampled.
            if transfers is self._downloads:
                if connection.transport.is_closing() or traffic.unsent_bytes(connection.transport):
                    traffic.reset(connection.transport)
            elif connection.awaits_body:
                connection.refuse_slow_body("The request's body was too slow for a full server.")
                connection.hang_up()

    async def _sample(self, elapsed_s: float) -> None:
        for number, connection in enumerate(list(self._connections), 1):
            if connection in self._connections:
                self._sample_upload(connection, elapsed_s)
                self._sample_download(connection, elapsed_s)
            if number % _SAMPLES_PER_TURN == 0:
                await asyncio.sleep(0)

    def _sample_upload(self, connection: Any, elapsed_s: float) -> None:
        if not (isinstance(connection, HttpConnection) and connection.lacks_body):
            self._uploads.pop(connection, None)
            return
        if not connection.awaits_body:  # the count is kept, since an app may wait in short spells
            return
        # The kernel's count is better, because TLS gives up nothing of a record until it is whole.
        totals = traffic.totals(connection.transport)
        total = totals[1] if totals else connection.body_bytes
        upload = self._uploads.get(connection)
        if upload is None or total < upload.total_bytes:
            self._uploads[connection] = Transfer(total)
            return
        upload.advance(total, elapsed_s)
        if upload.stalled_s >= self._body_timeout_s:
            timeout_ms = round(self._body_timeout_s * 1000)
            connection.refuse_slow_body(f"The request's body stalled for {timeout_ms} ms.")

    def _sample_download(self, connection: Any, elapsed_s: float) -> None:
        transport = connection.transport
        unsent = traffic.unsent_bytes(transport)
        # A TLS connection that is closing waits for the client to take the close, and to reply.
        if not (unsent or transport.is_closing()):
            self._downloads.pop(connection, None)
            return
        totals = traffic.totals(transport)
        if (download := self._downloads.get(connection)) is None:
            self._downloads[connection] = Transfer(totals[0] if totals else 0, unsent)
            return
        if totals:
            download.advance(totals[0], elapsed_s)
        else:
            # With no count, any change is taken to mean that the client took all that waited.
            moved = 0 if unsent == download.unsent_bytes else download.unsent_bytes
            download.advance(download.total_bytes + moved, elapsed_s)
        download.unsent_bytes = unsent
        if download.stalled_s >= self._send_timeout_s:
            traffic.reset(transport)
