"""Runs uvicorn in a member, with a drain that loses no request and has a single deadline."""

from __future__ import annotations

import asyncio
import logging
import socket
import traceback
from contextlib import suppress
from copy import copy
from time import monotonic
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from yatta._server.config import APP_SHUTDOWN_S
from yatta._server.port import BACKLOG
from yatta.asgi._lifespan import is_broken
from yatta.asgi._service import STATE_KEY, Service
from yatta.asgi._types import Receive, Scope, Send

_log = logging.getLogger("yatta.serve")

# During a stop, an idle connection stays open this long, so that a request that is already on its
# way can arrive.
IDLE_WINDOW_S = 1.0
_POLL_S = 0.02

_CLOSE = (b"connection", b"close")
_REFUSAL_BODY = b'{"detail": "The service is stopping."}'
_REFUSAL = (
    b"HTTP/1.1 503 Service Unavailable\r\nretry-after: 1\r\nconnection: close\r\n"
    b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%b"
) % (len(_REFUSAL_BODY), _REFUSAL_BODY)


class HttpConnection(HttpToolsProtocol):
    """uvicorn's HTTP protocol, extended to tell whether a request is in progress.

    uvicorn treats a connection that has sent half of its headers as idle, and would close it during
    a drain. This class counts it as busy.
    """

    _in_headers = False
    _keep_alive = True

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # On "::", an IPv4 client has a mapped address, which matches no list of trusted proxies.
        if self.client and self.client[0].startswith("::ffff:"):
            self.client = (self.client[0].removeprefix("::ffff:"), self.client[1])

    def on_message_begin(self) -> None:
        self._in_headers = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._in_headers = False
        super().on_headers_complete()
        if not self._keep_alive:
            self.end_keep_alive()

    def end_keep_alive(self) -> None:
        """Make the next response that begins say `Connection: close`, and be the last."""
        self._keep_alive = False
        cycle = self.cycle
        if cycle is not None and not cycle.response_started and _CLOSE not in cycle.default_headers:
            cycle.default_headers = [*cycle.default_headers, _CLOSE]

    @property
    def busy(self) -> bool:
        return self._in_headers or (self.cycle is not None and not self.cycle.response_complete)

    def refuse(self) -> None:
        """Answer a request in progress with 503, unless its response has begun.

        Whatever the app sends afterwards is dropped.
        """
        cycle = self.cycle
        mid_response = cycle is not None and cycle.response_started and not cycle.response_complete
        if self.busy and not mid_response and not self.transport.is_closing():
            self.transport.write(_REFUSAL)
        if cycle is not None:
            cycle.disconnected = True


class HttpServer:
    """Drives uvicorn one step at a time, so that the member decides when each step happens.

    The methods are called in this order: `start_app`, `accept`, `end_keep_alive`, `stop_accepting`,
    `drain`, `stop_app`. Each `until` is a time on the monotonic clock.
    """

    def __init__(self, app: Any, service: Service) -> None:
        self._config = config = uvicorn.Config(
            app, http=HttpConnection, log_config=None, access_log=False, server_header=False
        )
        config.load()
        self._server = uvicorn.Server(config)
        self._state = self._server.server_state
        self._keep_alive = True
        self._lifespan = self._server.lifespan = config.lifespan_class(copy(config))
        self._lifespan.config.loaded_app = self._run_lifespan
        self._lifespan.state[STATE_KEY] = self._service = service

    async def start_app(self) -> bool:
        """Run the app's lifespan start-up. Returns whether it succeeded."""
        await self._lifespan.startup()
        return not self._lifespan.should_exit

    async def accept(self, listener: socket.socket) -> None:
        self._listener = listener
        await self._server.on_tick(0)
        # uvicorn's main loop keeps the `Date` header current.
        self._ticker = asyncio.create_task(self._server.main_loop())
        self._acceptor = await asyncio.get_running_loop().create_server(
            self._make_connection, sock=listener.dup(), backlog=BACKLOG
        )

    async def adopt(self, client: socket.socket) -> HttpConnection:
        """Serve a socket that is already connected."""
        loop = asyncio.get_running_loop()
        _, connection = await loop.connect_accepted_socket(self._make_connection, client)
        return connection

    def end_keep_alive(self) -> None:
        """From now on, every answer says `Connection: close`."""
        self._keep_alive = False
        for connection in self._state.connections:
            if isinstance(connection, HttpConnection):
                connection.end_keep_alive()

    async def stop_accepting(self, *, has_successor: bool) -> None:
        """Close this member's copy of the listening socket.

        With no successor, the connections in the kernel's queue are accepted first, because closing
        the socket would reset them.
        """
        self._acceptor.close()
        queued: list[socket.socket] = []
        with self._listener, suppress(OSError):
            while not has_successor and len(queued) < BACKLOG:
                client, _ = self._listener.accept()
                queued.append(client)
        await asyncio.gather(*map(self.adopt, queued), return_exceptions=True)

    async def drain(self, until: float) -> None:
        """Wait for requests to finish, closing idle connections. At `until`, close the rest."""
        state = self._state
        idle_since: dict[Any, float] = {}
        closing: set[Any] = set()
        while True:
            # Data that has arrived by now is read during the sleep below. Idle time is measured up
            # to this moment, so that an unread request is not mistaken for idleness.
            read_up_to = monotonic()
            # Sleep before looking, so that connections that were only just accepted are seen.
            await asyncio.sleep(_POLL_S)
            now = monotonic()
            for connection in state.connections - closing:
                idle_s = read_up_to - idle_since.setdefault(connection, now)
                if isinstance(connection, HttpConnection) and connection.busy:
                    del idle_since[connection]
                elif idle_s >= self._idle_timeout_s(connection) or now >= until:
                    closing.add(connection)
                    # For a WebSocket, this tells the client that the service is restarting.
                    connection.shutdown()
            if not (state.connections or state.tasks):
                return
            if now >= until:
                await self._force_close()
                return

    async def stop_app(self, until: float) -> None:
        """Run the app's lifespan shutdown, then shut its runtimes down even if that hangs."""
        shutdown = asyncio.create_task(self._lifespan.shutdown())
        await asyncio.wait([shutdown], timeout=max(until - monotonic(), 0) + APP_SHUTDOWN_S)
        await asyncio.gather(*(runtime.shutdown() for runtime in self._service.runtimes))
        _, unfinished = await asyncio.wait([shutdown], timeout=_POLL_S)
        if unfinished:
            _log.warning("The app's own shutdown did not finish in time.")

    def _idle_timeout_s(self, connection: object) -> float:
        """How long a connection may be idle during the drain before it is closed.

        A member that is only being replaced is in no hurry, so its HTTP connections keep the usual
        keep-alive timeout. Anything else gets the short window.
        """
        retiring = isinstance(connection, HttpConnection) and not self._service.stopping
        return self._config.timeout_keep_alive if retiring else IDLE_WINDOW_S

    async def _force_close(self) -> None:
        """End a drain that timed out: answer 503, close connections and cancel requests."""
        requests = list(self._state.tasks)
        tasks = sum(runtime.get_active_task_count() for runtime in self._service.runtimes)
        if requests:
            _log.warning(
                "The drain timed out with %d task(s) still in flight, and %d request(s). Forcing.",
                tasks,
                len(requests),
                extra={"event": "drain_timeout"},
            )
        for connection in list(self._state.connections):
            if isinstance(connection, HttpConnection):
                connection.refuse()
            connection.transport.close()
        logging.getLogger("uvicorn.error").addFilter(_is_not_a_cancellation)
        for request in requests:
            request.cancel()
        if requests:
            await asyncio.wait(requests, timeout=10 * _POLL_S)

    async def _run_lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Run the app's lifespan, and fail the start-up if the app turns out to be broken.

        uvicorn alone would take any exception to mean that the app has no lifespan, and serve it
        anyway.
        """
        try:
            await self._config.loaded_app(scope, receive, send)
        except Exception as error:
            if is_broken(error) and not self._lifespan.startup_event.is_set():
                await send({"type": "lifespan.startup.failed", "message": traceback.format_exc()})
            raise

    def _make_connection(self) -> HttpConnection:
        connection = HttpConnection(self._config, self._state, self._lifespan.state)
        if not self._keep_alive:
            connection.end_keep_alive()
        return connection


def _is_not_a_cancellation(record: logging.LogRecord) -> bool:
    """A log filter that drops uvicorn's tracebacks for requests that the drain cancelled."""
    _, error, _ = record.exc_info or (None, None, None)
    return not isinstance(error, asyncio.CancelledError)
