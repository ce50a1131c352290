"""Wraps an app's lifespan in the runtime's, whether or not the app speaks that protocol."""

from __future__ import annotations

import logging
import traceback
from time import monotonic

from yatta.asgi._service import Service
from yatta.asgi._types import App, Message, Receive, Scope, Send
from yatta.runtime import Runtime

_log = logging.getLogger("yatta")


def is_broken(error: Exception) -> bool:
    """ASGI lets an app refuse the lifespan protocol by raising. These are mistakes, not refusals.

    Starlette builds its middleware on the first call, and would fail again on every request.
    """
    places = (frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__))
    return (
        isinstance(error, TypeError | NameError | ImportError) or "build_middleware_stack" in places
    )


class Lifespan:
    def __init__(self, runtime: Runtime, service: Service, receive: Receive, send: Send) -> None:
        self._runtime = runtime
        self._service = service
        self._receive = receive
        self._send = send
        self._unread: list[Message] = []
        self._started = False
        self._shutting_down = False
        self._over = False

    async def run(self, app: App, scope: Scope) -> None:
        self._unread.append(await self._receive())
        try:
            await self._runtime.start()
        except Exception:
            await self._send({"type": "lifespan.startup.failed", "message": traceback.format_exc()})
            raise
        try:
            await self._run_app(app, scope)
            # An app that has no lifespan, as Django has none, leaves the rest of it to us.
            if not (self._started or self._over):
                await self._relay({"type": "lifespan.startup.complete"})
            self._unread.clear()
            while not (self._shutting_down or self._over):
                await self._next()
            if not self._over:
                await self._relay({"type": "lifespan.shutdown.complete"})
        finally:
            await self._runtime.shutdown()

    async def _run_app(self, app: App, scope: Scope) -> None:
        try:
            await app(scope, self._next, self._relay)
        except Exception as error:
            if self._over:
                raise
            if not self._unread or is_broken(error):  # it did not just refuse the protocol
                phase = "shutdown" if self._shutting_down else "startup"
                if phase == "startup" and self._started:
                    _log.exception("The app's lifespan failed.")
                    return
                message = traceback.format_exc()
                await self._relay({"type": f"lifespan.{phase}.failed", "message": message})
                raise

    async def _next(self) -> Message:
        message = self._unread.pop() if self._unread else await self._receive()
        if message["type"] == "lifespan.shutdown":
            self._shutting_down = self._service.stopping = True
        return message

    async def _relay(self, message: Message) -> None:
        if message["type"] == "lifespan.startup.complete":
            self._started = True
        else:
            self._over = True
            if self._started:
                await self._drain()
            await self._runtime.shutdown()
        await self._send(message)

    async def _drain(self) -> None:
        until = self._service.drain_until
        timeout_ms = None if until is None else max(0.0, until - monotonic()) * 1000
        if not await self._runtime.drain(timeout_ms):
            count = self._runtime.get_active_task_count()
            _log.warning(
                "The drain timed out with %d task(s) still in flight.",
                count,
                extra={"event": "drain_timeout"},
            )
