"""Serves the admin port on the supervisor's event loop, under the same limits as the app's port."""

from __future__ import annotations

import asyncio
import socket

import uvicorn

from yatta._admin.web import AdminApp, is_loopback
from yatta._server.acceptor import Acceptor
from yatta._server.config import ServeConfig
from yatta._server.port import address_of
from yatta._server.status import Status


class AdminServer:
    def __init__(self, listener: socket.socket, status: Status, limits: ServeConfig) -> None:
        host, _ = address_of(listener)
        config = uvicorn.Config(
            AdminApp(status.gather, loopback=is_loopback(host)),
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            server_header=False,
            proxy_headers=False,
        )
        config.load()
        server = uvicorn.Server(config)
        # uvicorn's main loop keeps the `Date` header current.
        self._ticker = asyncio.create_task(server.main_loop())
        self._sampler = asyncio.create_task(status.keep_sampling())
        self._acceptor = Acceptor(limits, config, server.server_state, {})
        self._acceptor.start(listener)

    def close(self) -> None:
        """Close without waiting for clients, so that none can delay the service's exit."""
        self._ticker.cancel()
        self._sampler.cancel()
        self._acceptor.watching.cancel()
        self._acceptor.stop(accept_queued=False)
        for connection in self._acceptor.connections:
            connection.cut_off()
