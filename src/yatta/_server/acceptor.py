"""Accepts connections, but never so many that the process runs out of descriptors."""

from __future__ import annotations

import asyncio
import logging
import socket
from contextlib import suppress
from heapq import nsmallest
from math import inf
from operator import attrgetter
from ssl import SSLContext
from time import monotonic
from typing import Any

import psutil
from uvicorn import Config
from uvicorn.server import ServerState

from yatta._server.config import ServeConfig
from yatta._server.connection import HttpConnection
from yatta._server.descriptors import connection_limit
from yatta._server.logs import log_event
from yatta._server.port import BACKLOG
from yatta._server.watchdog import Watchdog

_ACCEPTS_PER_TURN = 64
_PAUSE_S = 0.05
_WARN_EVERY_S = 60.0
# The loop's own limit on closing a TLS connection includes the time to send what is left, so it
# would cut a slow download short. The watchdog bounds the close instead.
_TLS_CLOSE_S = 10**6


class Acceptor:
    """Makes an `HttpConnection` of each client of a listening socket.

    When it is full and another client waits, it closes the connections that have been silent the
    longest, and then those that trickle. If all are in use, clients wait in the kernel's queue.
    `loop.create_server` can do neither, and hides a connection until its TLS handshake is over.
    """

    def __init__(
        self,
        limits: ServeConfig,
        config: Config,
        state: ServerState,
        app_state: dict[str, Any],
        tls: SSLContext | None = None,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._arguments = (limits, config, state, app_state)
        self._state = state
        self._tls: dict[str, Any] = {}
        if tls is not None:
            self._tls = {
                "ssl": tls,
                "ssl_handshake_timeout": limits.header_timeout_ms / 1000,
                "ssl_shutdown_timeout": _TLS_CLOSE_S,
            }
        self._watchdog = Watchdog(state.connections, limits)
        self._connecting: dict[HttpConnection, asyncio.Task[None]] = {}
        self._keep_alive = True
        self._resume_timer: asyncio.TimerHandle | None = None
        self._warned_at = -inf

    @property
    def connections(self) -> set[Any]:
        """Every open connection, with WebSockets and those still in their TLS handshake."""
        return {*self._state.connections, *self._connecting}

    def start(self, listener: socket.socket) -> None:
        self._listener = listener
        self._other_descriptors = psutil.Process().num_fds()
        listener.setblocking(False)
        # It outlives `stop`, so that a stalled client cannot hold up a drain.
        self.watching = self._loop.create_task(self._watchdog.run())
        self._resume()

    def stop(self, *, accept_queued: bool) -> None:
        """Close this process's copy of the listening socket."""
        if self._resume_timer is not None:
            self._resume_timer.cancel()
        self._loop.remove_reader(self._listener.fileno())
        with self._listener, suppress(OSError):
            for _ in range(BACKLOG if accept_queued else 0):
                self.adopt(self._listener.accept()[0])

    def adopt(self, client: socket.socket) -> HttpConnection:
        """Serve a socket that is already connected."""
        connection = HttpConnection(client, *self._arguments)
        if not self._keep_alive:
            connection.end_keep_alive()
        self._connecting[connection] = self._loop.create_task(self._connect(connection, client))
        return connection

    def end_keep_alive(self) -> None:
        """From now on, every answer says `Connection: close`."""
        self._keep_alive = False
        for connection in self._http_connections():
            connection.end_keep_alive()

    async def _connect(self, connection: HttpConnection, client: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(lambda: connection, client, **self._tls)
        except OSError:  # the client has left, or failed its handshake
            connection.hang_up()
        finally:
            del self._connecting[connection]

    def _on_readable(self) -> None:
        count = len(self._state.connections) + len(self._connecting)
        room = connection_limit(self._other_descriptors) - count
        if room <= 0:
            self._make_room(count)
        for _ in range(min(room, _ACCEPTS_PER_TURN)):
            try:
                client, _ = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # the app has used up the descriptors, or the kernel its memory
                self._make_room(count)
                return
            self.adopt(client)

    def _make_room(self, count: int) -> None:
        """Close up to an eighth of the connections, and pause while their descriptors are freed."""
        now = monotonic()
        evictable = (each for each in self._http_connections() if each.evictable_at <= now)
        wanted = count // 8 + 1
        silent = nsmallest(wanted, evictable, key=attrgetter("evictable_at"))
        for connection in silent:
            connection.hang_up()
        self._watchdog.drop_slowest(wanted - len(silent))
        self._loop.remove_reader(self._listener.fileno())
        self._resume_timer = self._loop.call_later(_PAUSE_S, self._resume)
        if now - self._warned_at >= _WARN_EVERY_S:
            self._warned_at = now
            message = (
                f"The limit on descriptors has no room for more than {count} connections. "
                "Silent and trickling ones are being closed. To hold more, raise `ulimit -n`."
            )
            log_event("connections_full", message, level=logging.WARNING)

    def _resume(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._on_readable)

    def _http_connections(self) -> list[HttpConnection]:
        return [each for each in self.connections if isinstance(each, HttpConnection)]
