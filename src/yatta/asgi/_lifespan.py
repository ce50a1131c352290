"""Wraps an app's lifespan in the runtime's, whether or not the app speaks that protocol."""

from __future__ import annotations

import logging
import traceback
from time import monotonic
from typing import TYPE_CHECKING

from yatta.asgi._service import Service, active_handlers
from yatta.asgi._types import App, Message, Receive, Scope, Send
from yatta.runtime import Runtime

if TYPE_CHECKING:
    from yatta.asgi._jobs import ServedQueue

_log = logging.getLogger("yatta")


def is_broken(error: Exception) -> bool:
    """Whether an error from the app's lifespan is a bug, and not a refusal of the protocol.

    ASGI lets an app refuse the lifespan protocol by raising, so most errors are ignored. The types
    below point to a mistake in the code. So does a failure to build Starlette's middleware: that
    happens on the first call, and would fail again on every request.
    """
    places = (frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__))
    return (
        isinstance(error, TypeError | NameError | ImportError) or "build_middleware_stack" in places
    )


class Lifespan:
    """Sits between the server and the app for one run of the lifespan protocol.

    The runtime starts before the app sees the start-up message. It is drained and shut down before
    the server hears that the app has shut down. Jobs are claimed only between the end of the app's
    start-up and the beginning of its shutdown.
    """

    def __init__(
        self,
        runtime: Runtime,
        queue: ServedQueue | None,
        service: Service,
        receive: Receive,
        send: Send,
    ) -> None:
        self._runtime = runtime
        self._queue = queue
        self._service = service
        self._receive = receive
        self._send = send
        self._unread: list[Message] = []
        self._started = False
        self._shutting_down = False
        self._finished = False

    async def run(self, app: App, scope: Scope) -> None:
        self._unread.append(await self._receive())
        try:
            await self._runtime.start()
        except Exception:
            await self._fail_startup()
            raise
        try:
            await self._prepare_queue(app_has_started=False)
            await self._run_app(app, scope)
            # An app with no lifespan, such as Django, returns without finishing the protocol. Send
            # the remaining messages for it.
            if not (self._started or self._finished):
                await self._app_send({"type": "lifespan.startup.complete"})
            self._unread.clear()
            while not (self._shutting_down or self._finished):
                await self._app_receive()
            if not self._finished:
                await self._app_send({"type": "lifespan.shutdown.complete"})
        finally:
            await self._shut_down()

    async def _prepare_queue(self, *, app_has_started: bool) -> None:
        """Check the queue before the app's start-up, and enter it afterwards."""
        if self._queue is None:
            return
        try:
            if not app_has_started:
                await self._queue.check()
            elif self._service.is_supervised:
                self._queue.check_free()
            else:
                await self._queue.enter()
        except Exception:
            await self._fail_startup()
            raise

    async def _fail_startup(self) -> None:
        message = traceback.format_exc()
        self._finished = True
        await self._shut_down()
        await self._send({"type": "lifespan.startup.failed", "message": message})

    async def _shut_down(self) -> None:
        try:
            await self._runtime.shutdown()
        finally:
            if self._queue is not None:
                await self._queue.leave()

    async def _run_app(self, app: App, scope: Scope) -> None:
        try:
            await app(scope, self._app_receive, self._app_send)
        except Exception as error:
            if self._finished:
                raise
            # An app that raises before it reads a message is only refusing the protocol, unless the
            # error shows a bug. Anything else is a failure.
            if not self._unread or is_broken(error):
                phase = "shutdown" if self._shutting_down else "startup"
                if phase == "startup" and self._started:
                    _log.exception("The app's lifespan failed.")
                    return
                message = traceback.format_exc()
                await self._app_send({"type": f"lifespan.{phase}.failed", "message": message})
                raise

    async def _app_receive(self) -> Message:
        """The `receive` that the app gets. It replays the start-up message that `run` read."""
        message = self._unread.pop() if self._unread else await self._receive()
        if message["type"] == "lifespan.shutdown":
            self._shutting_down = self._service.stopping = True
            if self._queue is not None:
                self._queue.stop_claiming()
        return message

    async def _app_send(self, message: Message) -> None:
        """The `send` that the app gets. It stops the runtime before a final message goes on."""
        if message["type"] == "lifespan.startup.complete":
            await self._prepare_queue(app_has_started=True)
            self._started = True
        elif self._finished and not self._started:
            return  # the server has already been told that the start-up failed
        else:
            self._finished = True
            if self._started:
                await self._drain()
            await self._shut_down()
        await self._send(message)

    async def _drain(self) -> None:
        """Wait for tasks until the deadline of `yatta serve`, or else the runtime's own timeout."""
        until = self._service.drain_until
        timeout_ms = None if until is None else max(0.0, until - monotonic()) * 1000
        if await self._runtime.drain(timeout_ms):
            return
        await self._service.wait_for_jobs()
        if count := self._runtime.get_active_task_count():
            _log.warning(
                "The drain timed out with %d task(s) still in flight.%s",
                count,
                self._service.note_cut_short(active_handlers([self._runtime])),
                extra={"event": "drain_timeout"},
            )
