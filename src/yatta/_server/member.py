"""One member: a process that runs the app and its runtime, on its supervisor's commands."""

from __future__ import annotations

import asyncio
import json
import logging
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from ssl import SSLContext
from typing import Any, NoReturn

import uvloop

from yatta._platform import exit_without_waiting
from yatta._server import protocol
from yatta._server.config import CONFIG_VARIABLE, ServeConfig, ServeError
from yatta._server.handover import Handover
from yatta._server.http import HttpServer
from yatta._server.jobs_only import JobsOnlyServer, app_of
from yatta._server.loading import load_object
from yatta._server.logs import configure_logging
from yatta._server.protocol import BOOT_FAILED, SIGNALS
from yatta._server.reporter import Reporter
from yatta._server.tls import load_tls
from yatta.asgi._service import Service
from yatta.runtime._control import exclusive_listeners

_log = logging.getLogger("yatta.serve")


class Member:
    """Boots the app, serves it until told to stop or retire, and then drains it."""

    def __init__(self, control: socket.socket, reports: socket.socket, config: ServeConfig) -> None:
        self._control = control
        self._config = config
        self._service = Service(is_supervised=True)
        self._loop = uvloop.new_event_loop()
        self._listener: asyncio.Future[socket.socket | None] = self._loop.create_future()
        self._stop_command: asyncio.Future[tuple[bytes, float]] = self._loop.create_future()
        self._has_successor = False
        self._handover = Handover(self._service, lambda: self._send_event(protocol.HEARTBEAT))
        self._reporter = Reporter(reports, self._service, self._loop)

    def run(self) -> int:
        """Run the member from boot to the end of its drain. Returns the exit code."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: self._send_event(protocol.SIGNALLED))
        signal.signal(signal.SIGHUP, lambda *_: None)
        os.register_at_fork(after_in_child=_restore_signals)
        exclusive_listeners.append(lambda: self._send_event(protocol.EXCLUSIVE))
        threading.Thread(target=self._receive_commands, name="yatta-orders", daemon=True).start()
        reporting = self._config.admin_port is not None
        if reporting:
            self._reporter.start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        asyncio.set_event_loop(self._loop)
        try:
            return self._load_and_serve()
        finally:
            if reporting:
                self._reporter.send()

    def _load_and_serve(self) -> int:
        try:
            tls = load_tls(self._config)
            app = self._import_app()
        except Exception as error:
            self._log_import_failure(error)
            return BOOT_FAILED
        configure_logging(self._config)
        asyncio.set_event_loop(self._loop)  # again, because `asyncio.run` in the app unsets it
        return self._loop.run_until_complete(self._serve(app, tls))

    def _import_app(self) -> Any:
        """Import the app with no loop running, so that it may call `asyncio.run`.

        An app that needs a running loop instead, to create a task, is imported again inside one.
        """

        async def load_in_loop() -> Any:
            return _load_app(self._config)

        try:
            return _load_app(self._config)
        except RuntimeError as error:
            if str(error) != "no running event loop":
                raise
        return self._loop.run_until_complete(load_in_loop())

    async def _serve(self, app: Any, tls: SSLContext | None) -> int:
        server = (
            HttpServer(app, self._service, self._config, tls)
            if self._config.serves_http
            else JobsOnlyServer(app, self._service)
        )
        if not await server.start_app():
            return BOOT_FAILED
        self._send_event(protocol.BOOTED)
        listener = await self._listener
        if isinstance(server, HttpServer) and listener is not None:
            await server.accept(listener)
        has_failed = not await self._enter_queues()
        if has_failed:  # its successor takes over the socket
            self._forward_stop(protocol.RETIRE)

        command, received_at = await self._stop_command
        accept_until = received_at + (
            self._config.pre_stop_ms / 1000 if command == protocol.STOP else 0
        )
        self._service.drain_until = until = accept_until + self._config.drain_timeout_ms / 1000
        if isinstance(server, HttpServer):
            await self._stop_http(server, accept_until, until)
        else:
            await server.stop_app()
        self._send_event(protocol.DRAINED)
        return int(has_failed)

    async def _enter_queues(self) -> bool:
        """Each was tried during the boot, so this seldom fails."""
        try:
            for queue in self._service.served_queues:
                await queue.enter()
        except Exception:
            _log.exception("The jobs could not be started.")
            return False
        return True

    async def _stop_http(self, server: HttpServer, accept_until: float, until: float) -> None:
        server.end_keep_alive()
        # Do not sleep at all if there is no time to wait. Even a sleep of zero runs the loop once,
        # and a client that was told to close could reconnect to this member meanwhile.
        if (pre_stop_s := accept_until - time.monotonic()) > 0:
            await asyncio.sleep(pre_stop_s)
        server.stop_accepting(has_successor=self._has_successor)
        await server.drain(until)
        await server.stop_app(until)

    def _log_import_failure(self, error: Exception) -> None:
        configure_logging(self._config)
        event = {"event": "failed_boot"}
        if not isinstance(error, ServeError):
            _log.error("The app could not be imported.", exc_info=error, extra=event)
        elif self._config.log_format == "json":
            _log.error("%s", error, extra=event)
        else:
            sys.stderr.write(f"Error: {error}\n")

    def _receive_commands(self) -> None:
        """Read the supervisor's commands. If it dies, drain and then kill this process group.

        This runs on a thread, so that a blocked event loop can neither delay the start of the
        drain's timeout nor keep the member alive after its supervisor has gone.
        """
        serving = False
        with suppress(OSError):
            while True:
                command, descriptors, _, _ = socket.recv_fds(self._control, 1, 1)
                if not command:
                    break
                if command == protocol.SERVE:
                    serving = True
                    listener = socket.socket(fileno=descriptors[0]) if descriptors else None
                    if listener is not None:
                        listener.set_inheritable(False)
                    self._loop.call_soon_threadsafe(self._listener.set_result, listener)
                else:
                    self._forward_stop(command)
        # The control socket has closed, which means that the supervisor has died.
        if serving:
            self._forward_stop(protocol.STOP)
            time.sleep(self._config.stop_timeout_s)
        os.killpg(0, signal.SIGKILL)

    def _forward_stop(self, command: bytes) -> None:
        """Pass HAND_OVER, RETIRE or STOP from the command thread to the event loop."""
        # This is set here, and not on the loop, because STOP can arrive before a blocked loop has
        # acted on RETIRE. The successor is then stopping too, so this member must answer the queued
        # connections.
        self._has_successor = command != protocol.STOP
        self._loop.call_soon_threadsafe(self._on_stop, command, time.monotonic())

    def _on_stop(self, command: bytes, received_at: float) -> None:
        self._service.stopping |= command == protocol.STOP
        for queue in self._service.served_queues:
            queue.stop_claiming()
        until = received_at + self._config.drain_timeout_ms / 1000
        if command != protocol.HAND_OVER:
            self._handover.limit(until)
        elif not self._stop_command.done():
            self._handover.begin(until)
        if not self._stop_command.done():
            self._stop_command.set_result((command, received_at))

    def _send_event(self, event: bytes) -> None:
        with suppress(OSError):
            self._control.send(event)


def _restore_signals() -> None:
    """Reset the handlers in a process that the app forks.

    Otherwise a signal to that process would be reported to the supervisor as the member's own.
    """
    for number in SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def _load_app(config: ServeConfig) -> Any:
    app = load_object(name := config.app, "main:app" if config.serves_http else "main:jobs")
    if not config.serves_http:
        return app_of(app, name, config.subsystems)
    if not callable(app):
        raise ServeError(f"{name!r} is not an ASGI app: its type is {type(app).__name__}.")
    return app


def main() -> NoReturn:
    """The entry point. `MemberProcess` passes two descriptors as arguments."""
    if os.environ.pop(protocol.VERSION_VARIABLE, None) != protocol.installed_version():
        sys.stderr.write(f"Error: {protocol.OTHER_VERSION}\n")
        sys.exit(BOOT_FAILED)
    control, reports = (socket.socket(fileno=int(each)) for each in sys.argv[1:3])
    config = ServeConfig(**json.loads(os.environ.pop(CONFIG_VARIABLE)))
    control.set_inheritable(False)
    reports.set_inheritable(False)
    del sys.argv[1:]
    exit_without_waiting(Member(control, reports, config).run())
