"""Turns a call's unhandled failure into the right status, whatever the framework did with it."""

from __future__ import annotations

import json
import logging
import sys
from contextvars import ContextVar

from yatta.asgi._types import App, Message, Receive, Scope, Send
from yatta.runtime import (
    MemoryLimitError,
    MountError,
    QueueFullError,
    RuntimeClosedError,
    TaskTimeoutError,
    WorkerCrashError,
    WorkPausedError,
)
from yatta.runtime._control import ReaderScope

_log = logging.getLogger("yatta")

# Clients get fixed sentences, because an error's own message may hold a path or a user's data.
_ANSWERS: dict[type[BaseException], tuple[int, str]] = {
    TaskTimeoutError: (504, "The work took too long."),
    WorkerCrashError: (503, "A worker crashed."),
    MemoryLimitError: (503, "A worker crashed."),
    QueueFullError: (503, "Too much work is waiting."),
    RuntimeClosedError: (503, "The service is stopping."),
    WorkPausedError: (503, "Work is paused."),
    MountError: (503, "No worker is available."),
}

_current: ContextVar[Exchange] = ContextVar("yatta.exchange")


async def respond(send: Send, status: int, content: dict[str, str]) -> None:
    body = json.dumps(content).encode()
    headers = [
        (b"content-type", b"application/json"),
        (b"content-length", b"%d" % len(body)),
        (b"cache-control", b"no-store"),
    ]
    if status == 503:
        headers.append((b"retry-after", b"1"))
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


class Exchange:
    """One request, whose 500 is held back and replaced if a failed call was the cause of it.

    Starlette sends a 500 and then raises. Django sends one and never raises, but signals the error.
    """

    __slots__ = ("_held", "_send", "_started", "swallowed")

    def __init__(self, send: Send) -> None:
        self._send = send
        self._started = False
        self._held: list[Message] = []  # a 500 that may yet be replaced
        self.swallowed: BaseException | None = None  # the error that Django signalled

    async def run(self, app: App, scope: Scope, receive: Receive) -> None:
        token = _current.set(self)
        try:
            with ReaderScope():
                await app(scope, receive, self._relay)
        except Exception as error:
            if not await self._answer(scope, error):
                raise
        else:
            if self._held and not await self._answer(scope, self.swallowed):
                await self._release()
        finally:
            _current.reset(token)

    async def _relay(self, message: Message) -> None:
        if self._held or (
            message.get("status") == 500 and _failure_in(self.swallowed or sys.exception())
        ):
            self._held.append(message)
        else:
            # Early hints and other informational messages may come first, and commit to no status.
            if message["type"] == "http.response.start":
                self._started = True
            await self._send(message)

    async def _answer(self, scope: Scope, error: BaseException | None) -> bool:
        failure = _failure_in(error)
        if failure is None or self._started:
            await self._release()
            return False
        status, detail = _ANSWERS[type(failure)]
        _log.warning("Answered %r with %d: %r", scope["path"], status, failure)
        await respond(self._send, status, {"detail": detail})
        return True

    async def _release(self) -> None:
        while self._held:
            await self._send(self._held.pop(0))


def _failure_in(error: BaseException | None) -> BaseException | None:
    if isinstance(error, BaseExceptionGroup):
        failures = [_failure_in(each) for each in error.exceptions]
        return failures[0] if all(failures) else None
    return error if type(error) in _ANSWERS else None


def listen_to_django() -> None:
    if signals := sys.modules.get("django.core.signals"):
        signals.got_request_exception.connect(_note_swallowed)


def _note_swallowed(**_: object) -> None:
    if exchange := _current.get(None):
        exchange.swallowed = sys.exception()
