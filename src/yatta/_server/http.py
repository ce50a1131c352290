"""Runs uvicorn in a member, with a drain that loses no request and has a single deadline."""

from __future__ import annotations

import asyncio
import logging
import socket
import traceback
from copy import copy
from ssl import SSLContext
from time import monotonic
from typing import Any

import uvicorn

from yatta._server.acceptor import Acceptor
from yatta._server.config import APP_SHUTDOWN_S, ServeConfig
from yatta._server.connection import HttpConnection
from yatta.asgi._lifespan import is_broken
from yatta.asgi._service import STATE_KEY, Service, active_handlers
from yatta.asgi._types import Receive, Scope, Send

_log = logging.getLogger("yatta.serve")

# During a stop, an idle connection stays open this long, so that a request that is already on its
# way can arrive.
IDLE_WINDOW_S = 1.0
_POLL_S = 0.02


class HttpServer:
    """Drives uvicorn one step at a time, so that the member decides when each step happens.

    The methods are called in this order: `start_app`, `accept`, `end_keep_alive`, `stop_accepting`,
    `drain`, `stop_app`. Each `until` is a time on the monotonic clock.
    """

    def __init__(
        self, app: Any, service: Service, options: ServeConfig, tls: SSLContext | None = None
    ) -> None:
        self._config = config = uvicorn.Config(
            app,
            http=HttpConnection,
            log_config=None,
            server_header=False,
            access_log=options.access_log,
            timeout_keep_alive=options.timeout_keep_alive_ms / 1000,  # type: ignore[arg-type]
            proxy_headers=options.proxy_headers,
            forwarded_allow_ips=options.forwarded_allow_ips,
            root_path=options.root_path,
        )
        if options.access_log:
            logging.getLogger("uvicorn.access").setLevel(logging.INFO)
        config.load()
        self._retiring_idle_s = (
            min(options.timeout_keep_alive_ms, options.drain_timeout_ms / 2) / 1000
        )
        self._server = uvicorn.Server(config)
        self._state = self._server.server_state
        self._lifespan = self._server.lifespan = config.lifespan_class(copy(config))
        self._lifespan.config.loaded_app = self._run_lifespan
        self._lifespan.state[STATE_KEY] = self._service = service
        self._acceptor = Acceptor(options, config, self._state, self._lifespan.state, tls)

    async def start_app(self) -> bool:
        """Run the app's lifespan start-up. Returns whether it succeeded."""
        await self._lifespan.startup()
        return not self._lifespan.should_exit

    async def accept(self, listener: socket.socket) -> None:
        await self._server.on_tick(0)
        # uvicorn's main loop keeps the `Date` header current.
        self._ticker = asyncio.create_task(self._server.main_loop())
        self._acceptor.start(listener)

    def adopt(self, client: socket.socket) -> HttpConnection:
        """Serve a socket that is already connected."""
        return self._acceptor.adopt(client)

    def end_keep_alive(self) -> None:
        """From now on, every answer says `Connection: close`."""
        self._acceptor.end_keep_alive()

    def stop_accepting(self, *, has_successor: bool) -> None:
        """Close this member's copy of the listening socket.

        With no successor, the connections in the kernel's queue are accepted first, because closing
        the socket would reset them.
        """
        self._acceptor.stop(accept_queued=not has_successor)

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
            for connection in self._acceptor.connections - closing:
                idle_s = read_up_to - idle_since.setdefault(connection, now)
                if isinstance(connection, HttpConnection) and connection.busy:
                    del idle_since[connection]
                elif idle_s >= self._idle_timeout_s(connection) or now >= until:
                    closing.add(connection)
                    if isinstance(connection, HttpConnection):
                        connection.hang_up()
                    else:
                        connection.shutdown()  # tells a WebSocket that the service is restarting
            if not (self._acceptor.connections or state.tasks):
                return
            if now >= until:
                await self._force_close()
                return

    async def stop_app(self, until: float) -> None:
        """Run the app's lifespan shutdown, then shut its runtimes down even if that hangs."""
        shutdown = asyncio.create_task(self._lifespan.shutdown())
        await self._service.wait_for_jobs()
        await asyncio.wait([shutdown], timeout=max(until - monotonic(), 0) + APP_SHUTDOWN_S)
        await asyncio.gather(*(runtime.shutdown() for runtime in self._service.runtimes))
        await asyncio.gather(*(queue.leave() for queue in self._service.served_queues))
        _, unfinished = await asyncio.wait([shutdown], timeout=_POLL_S)
        if unfinished:
            _log.warning("The app's own shutdown did not finish in time.")

    def _idle_timeout_s(self, connection: object) -> float:
        """How long a connection may be idle during the drain before it is closed.

        A member that is only being replaced is in no hurry, so its HTTP connections keep the usual
        keep-alive timeout, if that is longer, up to half of the drain: the app's shutdown comes
        after them. Anything else gets the short window.
        """
        retiring = isinstance(connection, HttpConnection) and not self._service.stopping
        return max(self._retiring_idle_s if retiring else 0, IDLE_WINDOW_S)

    async def _force_close(self) -> None:
        """End a drain that timed out: answer 503, close connections and cancel requests."""
        requests = list(self._state.tasks)
        cut_short = active_handlers(self._service.runtimes)
        for connection in self._acceptor.connections:
            if isinstance(connection, HttpConnection):
                connection.cut_off()
            else:
                connection.transport.close()
        logging.getLogger("uvicorn.error").addFilter(_is_not_a_cancellation)
        for request in requests:
            request.cancel()
        if not requests:
            return
        await asyncio.wait(requests, timeout=10 * _POLL_S)
        if (finishing := self._service.finishing_jobs) and not finishing.done():
            cut_short -= active_handlers(self._service.runtimes)  # the jobs go on
        _log.warning(
            "The drain timed out with %d task(s) still in flight, and %d request(s). Forcing.%s",
            cut_short.total(),
            len(requests),
            self._service.note_cut_short(cut_short),
            extra={"event": "drain_timeout"},
        )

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


def _is_not_a_cancellation(record: logging.LogRecord) -> bool:
    """A log filter that drops uvicorn's tracebacks for requests that the drain cancelled."""
    _, error, _ = record.exc_info or (None, None, None)
    return not isinstance(error, asyncio.CancelledError)
