"""One member: a process that runs the app and its runtime, and takes its supervisor's orders."""

from __future__ import annotations

import asyncio
import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import Any, NoReturn

import uvloop
from uvicorn.importer import ImportFromStringError, import_from_string

from yatta._platform import exit_without_waiting
from yatta._server import plan as orders
from yatta._server.http import HttpServer
from yatta._server.plan import BOOT_FAILED, SIGNALS, Plan, ServeError, configure_logging
from yatta.asgi._service import Service


class Member:
    def __init__(self, control: socket.socket, plan: Plan) -> None:
        self._control = control
        self._plan = plan
        self._service = Service()
        self._loop = uvloop.new_event_loop()
        self._listener: asyncio.Future[socket.socket] = self._loop.create_future()
        self._dismissal: asyncio.Future[tuple[bytes, float]] = self._loop.create_future()

    def run(self) -> int:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: self._tell(orders.SIGNALLED))
        signal.signal(signal.SIGHUP, lambda *_: None)
        threading.Thread(target=self._listen, name="yatta-orders", daemon=True).start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        asyncio.set_event_loop(self._loop)
        return self._loop.run_until_complete(self._live())

    async def _live(self) -> int:
        try:
            app = _load(self._plan.app)
        except ServeError as error:
            sys.stderr.write(f"Error: {error}\n")
            return BOOT_FAILED
        except Exception:
            traceback.print_exc()
            return BOOT_FAILED
        configure_logging()
        server = HttpServer(app, self._service)
        if not await server.start_app():
            return BOOT_FAILED
        self._tell(orders.BOOTED)
        await server.accept(await self._listener)

        order, given_at = await self._dismissal
        accept_until = given_at + (self._plan.pre_stop_ms / 1000 if order == orders.STOP else 0)
        self._service.drain_until = until = accept_until + self._plan.drain_timeout_ms / 1000
        server.end_keep_alive()
        await asyncio.sleep(accept_until - time.monotonic())
        await server.stop_accepting(has_successor=order == orders.RETIRE)
        await server.drain(until)
        await server.stop_app(until)
        return 0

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
                    self._loop.call_soon_threadsafe(self._dismiss, order, time.monotonic())
        if serving:  # the supervisor has died
            self._loop.call_soon_threadsafe(self._dismiss, orders.STOP, time.monotonic())
            time.sleep(self._plan.longest_stop_s)
        os.killpg(0, signal.SIGKILL)

    def _dismiss(self, order: bytes, given_at: float) -> None:
        self._service.stopping |= order == orders.STOP
        if not self._dismissal.done():
            self._dismissal.set_result((order, given_at))

    def _tell(self, news: bytes) -> None:
        with suppress(OSError):
            self._control.send(news)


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
    control, plan = socket.socket(fileno=int(sys.argv[1])), Plan(**json.loads(sys.argv[2]))
    control.set_inheritable(False)
    del sys.argv[1:]
    exit_without_waiting(Member(control, plan).run())
