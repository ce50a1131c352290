"""One HTTP connection: uvicorn's protocol, with limits on what a client may send, and how slowly.

A request's head is its request line and its headers.
"""

from __future__ import annotations

import asyncio
import json
import socket
from contextlib import suppress
from http import HTTPStatus
from math import inf
from time import monotonic
from typing import Any

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from yatta._server.config import ServeConfig

# When the server is full, a connection may be closed once its client has kept it waiting this long
# for a request.
_EVICT_IDLE_S = 0.5
# After a refusal, input is read and dropped for this long. Closing with unread input would reset
# the connection, and the client might never see the answer.
_LINGER_S = 2.0
# Long enough for the event loop to read its sockets once.
_READ_S = 0.02

_INVALID = "Invalid HTTP request received."
_CLOSE = (b"connection", b"close")
# The headers that say where a request ends, and whether another may follow.
_FRAMING = (b"content-length", b"transfer-encoding", b"connection")


def _refusal(status: int, detail: str) -> bytes:
    body = json.dumps({"detail": detail})
    retry = "retry-after: 1\r\n" if status == 503 else ""
    return (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n{retry}connection: close\r\n"
        f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n{body}"
    ).encode()


class HttpConnection(HttpToolsProtocol):
    """Enforces the limits, and tells the drain and the acceptor whether it is in use.

    It is made as its socket is accepted, so it has no transport until any TLS handshake is over. A
    request whose head arrives in one piece, on a kept-alive connection, sets no timer of ours.
    """

    # CPython's attribute access is slower past 30 entries in an instance's dict, and uvicorn's own
    # nearly reach that.
    __slots__ = (
        "_ahead",
        "_head_bytes",
        "_head_is_counted",
        "_hung_up",
        "_in_head",
        "_keep_alive",
        "_limits",
        "_refusal",
        "_resuming",
        "_socket",
        "_timer",
        "_waiting_since",
        "body_bytes",
    )

    def __init__(
        self,
        client: socket.socket,
        limits: ServeConfig,
        config: Config,
        state: ServerState,
        app_state: dict[str, Any],
    ) -> None:
        super().__init__(config, state, app_state, asyncio.get_running_loop())
        self._socket = client
        self._limits = limits
        self._keep_alive = True
        self._hung_up = False
        self._in_head = False
        # Bytes since the parser last ended a head or a request, or gave some of a body. So this
        # bounds trailers and chunk extensions too.
        self._head_bytes = 0
        self._head_is_counted = True
        self.body_bytes = 0
        self._resuming = False
        # The request that is being answered while others are pipelined behind it. uvicorn keeps
        # only the last to arrive, so it would never tell this one that its client has gone.
        self._ahead: RequestResponseCycle | None = None
        self._waiting_since = monotonic()
        # Set once a request is refused, after which input is dropped. It is empty if it is too
        # late for an answer.
        self._refusal: bytes | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._start_head_timer()

    @property
    def busy(self) -> bool:
        """Whether a request is in progress. Unlike in uvicorn, half of a head counts."""
        return self._answering or (self._in_head and self._refusal is None)

    @property
    def evictable_at(self) -> float:
        """From when it may be closed to make room. Never, while a request is being answered."""
        if self._hung_up or self._answering:
            return inf
        if self.transport and self.transport.get_write_buffer_size():
            return inf
        return self._waiting_since + _EVICT_IDLE_S

    @property
    def lacks_body(self) -> bool:
        """Whether more of the body of the request that is being answered has yet to come."""
        return bool(self._answering and self.cycle.more_body) and self._refusal is None

    @property
    def awaits_body(self) -> bool:
        """Whether the app is waiting in `receive` for that."""
        return self.lacks_body and bool(self.cycle.message_event._waiters)

    def refuse_slow_body(self, detail: str) -> None:
        self._refuse(408, detail)

    def end_keep_alive(self) -> None:
        """Make the next response that begins say `Connection: close`, and be the last."""
        self._keep_alive = False
        cycle = self.cycle
        if cycle is not None and not cycle.response_started and _CLOSE not in cycle.default_headers:
            cycle.default_headers = [*cycle.default_headers, _CLOSE]

    def hang_up(self) -> None:
        """Close once all that was written is sent."""
        self._hung_up = True
        self._cancel_timer()
        if self.transport is not None and not self.transport.is_closing():
            self.transport.close()
        # This ends a TLS handshake, and the wait for the client's reply to a TLS close.
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)

    def cut_off(self) -> None:
        """Answer a request in progress with 503, unless its response has begun, and close.

        Whatever the app sends afterwards is dropped.
        """
        cycle = self._ahead or self.cycle
        mid_response = self._answering and cycle.response_started
        if self.busy and not mid_response and not self.transport.is_closing():
            self.transport.write(_refusal(503, "The service is stopping."))
        if cycle is not None:
            cycle.disconnected = True
        self.hang_up()

    # Called by the event loop. What runs for every request avoids `super()`, which is slow in 3.11.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # On "::", an IPv4 client has a mapped address, which matches no list of trusted proxies.
        if self.client and self.client[0].startswith("::ffff:"):
            self.client = (self.client[0].removeprefix("::ffff:"), self.client[1])

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_timer()
        if self._ahead is not None:
            self._ahead.disconnected = True
            self._ahead.message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._refusal is not None:
            return
        if self._head_bytes + len(data) > self._limits.max_header_bytes:
            self._receive_in_parts(data)
            return
        self._head_bytes += len(data)
        self._unset_keepalive_if_required()
        while True:
            try:
                self.parser.feed_data(data)
                break
            except HttpParserError:
                if self._refusal is None:
                    self.logger.warning(_INVALID)
                    self.send_400_response(_INVALID)
                return
            except HttpParserUpgrade as upgrade:
                if self._refusal is not None:
                    return
                if self._should_upgrade():
                    self.handle_websocket_upgrade()
                    return
                data = self._decline_upgrade() + data[upgrade.args[0] :]
        # Any byte stops uvicorn's keep-alive timer, even one that begins no request.
        if self._timer is None and not self._answering and self in self.connections:
            self._start_head_timer()

    # Called by the parser, and by uvicorn.

    def on_message_begin(self) -> None:
        self._in_head = True
        # The count was reset if another request ended earlier in the same data.
        self._head_is_counted = self._head_bytes > 0
        HttpToolsProtocol.on_message_begin(self)

    def on_headers_complete(self) -> None:
        if self._refusal is not None:
            return
        limits = self._limits
        if self._resuming:
            self._resuming = self._in_head = False
        elif not self._head_is_counted and self._parsed_head_bytes() > limits.max_header_bytes:
            self._refuse_head()
        elif 0 < limits.max_body_bytes < self._declared_bytes():
            self._refuse_body()
        else:
            self._in_head = False
            self._head_bytes = self.body_bytes = 0
            if self._timer is not None:
                self._cancel_timer()
            previous = self.cycle
            HttpToolsProtocol.on_headers_complete(self)
            if self.pipeline and self._ahead is None:
                self._ahead = previous
            # uvicorn 0.40 misses a `close` that is capitalised, or is one of several words.
            if not self.parser.should_keep_alive() and self.cycle is not previous:
                self.cycle.keep_alive = False
            if not self._keep_alive:
                self.end_keep_alive()

    def on_body(self, body: bytes) -> None:
        if self._refusal is not None:
            return
        self._head_bytes = 0
        self.body_bytes += len(body)
        if 0 < self._limits.max_body_bytes < self.body_bytes:
            self._refuse_body()
        else:
            HttpToolsProtocol.on_body(self, body)

    def on_message_complete(self) -> None:
        # The parser ends a request that offers an upgrade at its head, even if a body follows.
        if self._refusal is None and not self.parser.should_upgrade():
            self._head_bytes = 0
            HttpToolsProtocol.on_message_complete(self)

    def on_response_complete(self) -> None:
        self._waiting_since = monotonic()
        was_last = not self.pipeline
        self._ahead = None if was_last else self.pipeline[-1][0]
        HttpToolsProtocol.on_response_complete(self)
        if self._refusal is not None and was_last:
            self.cycle.disconnected = True  # it may be a request that was taken off the pipeline
            self._send_refusal(self._refusal)

    # Upgrades.

    def _should_upgrade(self) -> bool:
        """Whether to take the offer. Only a GET with no body can become a WebSocket."""
        if self.parser.get_method() != b"GET" or self._declared_bytes():
            return False
        is_chunked = any(name == b"transfer-encoding" for name, _ in self.headers)
        return not is_chunked and super()._should_upgrade()

    def _decline_upgrade(self) -> bytes:
        """Go on in HTTP/1.1. Returns what the parser must be given before the rest of the input.

        The app already has the request's head, but the parser has skipped its body. So a new
        parser is given a head with the same framing and no offer, which starts no request.
        """
        lines = [b"POST / HTTP/%b" % self.parser.get_http_version().encode()]
        lines += [b"%b:%b" % header for header in self.headers if header[0] in _FRAMING]
        self.parser = HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does
        self._resuming = True
        return b"\r\n".join([*lines, b"", b""])

    # The limits.

    @property
    def _answering(self) -> bool:
        cycle = self.cycle
        return cycle is not None and not (cycle.response_complete or cycle.disconnected)

    def _receive_in_parts(self, data: bytes) -> None:
        """Parse no more at a time than a head has room for, so that none can grow past that."""
        rest = memoryview(data)
        # A connection that becomes a WebSocket leaves `connections`.
        while rest and self in self.connections and not self.transport.is_closing():
            if self._refusal is not None:
                return
            if room := self._limits.max_header_bytes - self._head_bytes:
                self.data_received(rest[:room])  # type: ignore[arg-type]
                rest = rest[room:]
            else:
                self._refuse_head()

    def _parsed_head_bytes(self) -> int:
        return len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers)

    def _declared_bytes(self) -> int:
        for name, value in self.headers:
            if name == b"content-length":
                return int(value)
        return 0

    def _refuse_head(self) -> None:
        self._refuse(431, f"The request's headers are over {self._limits.max_header_bytes} bytes.")

    def _refuse_body(self) -> None:
        self._refuse(413, f"The request's body is over {self._limits.max_body_bytes} bytes.")

    def _refuse(self, status: int, detail: str) -> None:
        """Refuse the request that is arriving, once those before it have been answered."""
        self._refusal = _refusal(status, detail)
        cycle = self.cycle
        if self._in_head or cycle is None or not cycle.more_body:
            if self._answering:
                return
        elif self.pipeline:
            self.pipeline.popleft()  # the app has not seen this request yet
            return
        else:
            # The app is reading the body, and is told that the client has gone.
            cycle.disconnected = True
            cycle.waiting_for_100_continue = False
            cycle.message_event.set()
            if cycle.response_started:
                self._refusal = b""
        self._send_refusal(self._refusal)

    def _send_refusal(self, refusal: bytes) -> None:
        self._cancel_timer()
        if not self.transport.is_closing():
            self.transport.write(refusal)
            if self.transport.can_write_eof():
                self.transport.write_eof()
            self.flow.resume_reading()
            self._timer = self.loop.call_later(_LINGER_S, self.hang_up)

    def _start_head_timer(self) -> None:
        self._timer = self.loop.call_later(self._limits.header_timeout_ms / 1000, self._on_overdue)

    def _on_overdue(self) -> None:
        # If the loop was blocked, the head may have come in time, and be unread.
        self._timer = self.loop.call_later(_READ_S, self._on_head_timeout)

    def _on_head_timeout(self) -> None:
        if self._in_head:
            self._refuse(
                408, f"The request's headers took over {self._limits.header_timeout_ms} ms."
            )
        else:
            self.hang_up()

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
