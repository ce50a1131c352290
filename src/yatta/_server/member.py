"""One member: a process that runs the app and its runtime, and takes its supervisor's orders."""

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
from typing import Any, NoReturn

import uvloop
from uvicorn.importer import ImportFromStringError, import_from_string

from yatta._platform import exit_without_waiting
from yatta._server import plan as orders
from yatta._server.http import HttpServer
from yatta._server.logs import configure_logging
from yatta._server.plan import BOOT_FAILED, SIGNALS, Plan, ServeError
from yatta._server.reporter import Reporter
from yatta.asgi._service import Service

_log = logging.getLogger("yatta.serve")


class Member:
    def __init__(self, control: socket.socket, reports: socket.socket, plan: Plan) -> None:
        self._control = control
        self._plan = plan
        self._service = Service()
        self._loop = uvloop.new_event_loop()
        self._listener: asyncio.Future[socket.socket] = self._loop.create_future()
        self._dismissal: asyncio.Future[tuple[bytes, float]] = self._loop.create_future()
        self._has_successor = False
        self._reporter = Reporter(reports, self._service, self._loop)

    def run(self) -> int:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: self._tell(orders.SIGNALLED))
        signal.signal(signal.SIGHUP, lambda *_: None)
        os.register_at_fork(after_in_child=_restore_signals)
        threading.Thread(target=self._listen, name="yatta-orders", daemon=True).start()
        watched = self._plan.admin_port is not None
        if watched:
            self._reporter.start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        asyncio.set_event_loop(self._loop)
        try:
            return self._loop.run_until_complete(self._live())
        finally:
            if watched:
                self._reporter.send()

    async def _live(self) -> int:
        try:
            app = _load(self._plan.app)
        except Exception as error:
            self._explain(error)
            return BOOT_FAILED
        configure_logging(self._plan.log_format)
        server = HttpServer(app, self._service)
        if not await server.start_app():
            return BOOT_FAILED
        self._tell(orders.BOOTED)
        await server.accept(await self._listener)

        order, given_at = await self._dismissal
        accept_until = given_at + (self._plan.pre_stop_ms / 1000 if order == orders.STOP else 0)
        self._service.drain_until = until = accept_until + self._plan.drain_timeout_ms / 1000
        server.end_keep_alive()
        # Even a sleep of zero is a turn of the loop, in which a client sent away could come back.
        if (pre_stop_s := accept_until - time.monotonic()) > 0:
            await asyncio.sleep(pre_stop_s)
        await server.stop_accepting(has_successor=self._has_successor)
        await server.drain(until)
        await server.stop_app(until)
        self._tell(orders.DRAINED)
        return 0

    def _explain(self, error: Exception) -> None:
        configure_logging(self._plan.log_format)
        event = {"event": "failed_boot"}
        if not isinstance(error, ServeError):
            _log.error("The app could not be imported.", exc_info=error, extra=event)
        elif self._plan.log_format == "json":
            _log.error("%s", error, extra=event)
        else:
            sys.stderr.write(f"Error: {error}\n")

    def _listen(self) -> None:
        """On a thread, so that a blocked loop neither delays the clock nor makes an orphan."""
        serving = False
        with suppress(OSError):
            while (message := socket.recv_fds(self._control, 1, 1))[0]:
                order, descriptors = message[:2]
                if order == orders.SERVE:
                    serving = True
                    listener = socket.socket(fileno=descriptors[0])
                    listener.set_inheritable(False)
                    listener.setblocking(False)
                    self._loop.call_soon_threadsafe(self._listener.set_result, listener)
                else:
                    self._pass_on(order)
        if serving:  # the supervisor has died
            self._pass_on(orders.STOP)
            time.sleep(self._plan.longest_stop_s)
        os.killpg(0, signal.SIGKILL)

    def _pass_on(self, order: bytes) -> None:
        # A stop can overtake a retirement that a blocked loop has yet to act on.
        self._has_successor = order == orders.RETIRE
        self._loop.call_soon_threadsafe(self._dismiss, order, time.monotonic())

    def _dismiss(self, order: bytes, given_at: float) -> None:
        self._service.stopping |= order == orders.STOP
        if not self._dismissal.done():
            self._dismissal.set_result((order, given_at))

    def _tell(self, news: bytes) -> None:
        with suppress(OSError):
            self._control.send(news)


def _restore_signals() -> None:
    """A process that the app forks is an ordinary one, and does not speak for the member."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def _load(name: str) -> Any:
    if name.startswith("."):
        raise ServeError(f"Cannot load the app {name!r}. Name a module, not a path: main:app.")
    sys.path.insert(0, os.getcwd())
    try:
        app = import_from_string(name)
    except ImportFromStringError as error:
        raise ServeError(f"Cannot load the app {name!r}. {error}") from None
    except ModuleNotFoundError as error:
        if name.startswith(f"{error.name}."):
            raise ServeError(f"Cannot load the app {name!r}. {error}.") from None
        raise
    if not callable(app):
        raise ServeError(f"{name!r} is not an ASGI app: its type is {type(app).__name__}.")
    return app


def main() -> NoReturn:
    control, reports = (socket.socket(fileno=int(each)) for each in sys.argv[1:3])
    plan = Plan(**json.loads(sys.argv[3]))
    control.set_inheritable(False)
    reports.set_inheritable(False)
    del sys.argv[1:]
    exit_without_waiting(Member(control, reports, plan).run())
