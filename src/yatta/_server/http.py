"""uvicorn, with a drain that loses no request and that one clock bounds."""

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

from yatta._server.plan import APP_SHUTDOWN_S
from yatta._server.port import BACKLOG
from yatta.asgi._lifespan import is_broken
from yatta.asgi._service import STATE_KEY, Service
from yatta.asgi._types import Receive, Scope, Send

_log = logging.getLogger("yatta.serve")

IDLE_WINDOW_S = 1.0  # a request that is already on its way gets this long to arrive
_POLL_S = 0.02

_REFUSAL_BODY = b'{"detail": "The service is stopping."}'
_REFUSAL = (
    b"HTTP/1.1 503 Service Unavailable\r\nretry-after: 1\r\nconnection: close\r\n"
    b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%b"
) % (len(_REFUSAL_BODY), _REFUSAL_BODY)


class Connection(HttpToolsProtocol):
    """uvicorn takes a connection that has sent half of its headers to be idle. This does not."""

    _in_headers = False

    def on_message_begin(self) -> None:
        self._in_headers = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._in_headers = False
        super().on_headers_complete()

    @property
    def busy(self) -> bool:
        return self._in_headers or (self.cycle is not None and not self.cycle.response_complete)

    def refuse(self) -> None:
        cycle = self.cycle
        mid_response = cycle is not None and cycle.response_started and not cycle.response_complete
        if self.busy and not mid_response and not self.transport.is_closing():
            self.transport.write(_REFUSAL)
        if cycle is not None:
            cycle.disconnected = True


class HttpServer:
    def __init__(self, app: Any, service: Service) -> None:
        self._config = config = uvicorn.Config(
            app, http=Connection, log_config=None, access_log=False, server_header=False
        )
        config.load()
        self._server = uvicorn.Server(config)
        self._state = self._server.server_state
        self._lifespan = self._server.lifespan = config.lifespan_class(copy(config))
        self._lifespan.config.loaded_app = self._run_lifespan
        self._lifespan.state[STATE_KEY] = self._service = service

    async def start_app(self) -> bool:
        await self._lifespan.startup()
        return not self._lifespan.should_exit

    async def accept(self, listener: socket.socket) -> None:
        self._listener = listener
        await self._server.on_tick(0)
        self._ticker = asyncio.create_task(self._server.main_loop())  # keeps `Date` current
        self._acceptor = await asyncio.get_running_loop().create_server(
            self._connect, sock=listener.dup(), backlog=BACKLOG
        )

    def end_keep_alive(self) -> None:
        """From now on, every answer says `Connection: close`."""
        self._state.lame_duck = True
        for connection in self._state.connections:
            if isinstance(connection, Connection):
                connection.retire(within=IDLE_WINDOW_S)

    async def stop_accepting(self, *, has_successor: bool) -> None:
        self._acceptor.close()
        queued: list[socket.socket] = []
        with self._listener, suppress(OSError):
            while not has_successor and len(queued) < BACKLOG:  # closing would reset these
                queued.append(self._listener.accept()[0])
        loop = asyncio.get_running_loop()
        adoptions = (loop.connect_accepted_socket(self._connect, each) for each in queued)
        await asyncio.gather(*adoptions, return_exceptions=True)

    async def drain(self, until: float) -> None:
        state = self._state
        idle_since: dict[Any, float] = {}
        told: set[Any] = set()
        while True:
            heard = monotonic()  # all that has come by now is read during the sleep
            await asyncio.sleep(_POLL_S)  # first, for connections that were only just accepted
            now = monotonic()
            for connection in state.connections - told:
                silent_s = heard - idle_since.setdefault(connection, now)
                if isinstance(connection, Connection) and connection.busy:
                    del idle_since[connection]
                elif silent_s >= self._window(connection) or now >= until:
                    told.add(connection)
                    connection.shutdown()  # a WebSocket is told that the service is restarting
            if not (state.connections or state.tasks):
                return
            if now >= until:
                await self._force()
                return

    async def stop_app(self, until: float) -> None:
        shutdown = asyncio.create_task(self._lifespan.shutdown())
        await asyncio.wait([shutdown], timeout=max(until - monotonic(), 0) + APP_SHUTDOWN_S)
        await asyncio.gather(*(runtime.shutdown() for runtime in self._service.runtimes))
        if (await asyncio.wait([shutdown], timeout=_POLL_S))[1]:
            _log.warning("The app's own shutdown did not finish in time.")

    def _window(self, connection: object) -> float:
        """A member that only retires is in no hurry, so it hangs up no sooner than it ever did."""
        patient = isinstance(connection, Connection) and not self._service.stopping
        return self._config.timeout_keep_alive if patient else IDLE_WINDOW_S

    async def _force(self) -> None:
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
            if isinstance(connection, Connection):
                connection.refuse()
            connection.transport.close()
        logging.getLogger("uvicorn.error").addFilter(_is_not_a_cancellation)
        for request in requests:
            request.cancel()
        if requests:
            await asyncio.wait(requests, timeout=10 * _POLL_S)

    async def _run_lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._config.loaded_app(scope, receive, send)
        except Exception as error:
            if is_broken(error) and not self._lifespan.startup_event.is_set():
                await send({"type": "lifespan.startup.failed", "message": traceback.format_exc()})
            raise

    def _connect(self) -> Connection:
        return Connection(self._config, self._state, self._lifespan.state)


def _is_not_a_cancellation(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))
