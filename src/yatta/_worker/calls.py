"""The parts of running a task that both kinds of worker share."""

from __future__ import annotations

import importlib
import inspect
import pickle
from collections.abc import Iterable
from types import FrameType
from typing import Any

from yatta._errors import HandlerNotFoundError, MountError, PayloadError
from yatta._wire import exceptions, values
from yatta._wire.frames import RAISED, RESULT
from yatta._wire.shared_buffers import SharedBuffer, TooLargeError
from yatta._wire.specs import Extras, Target
from yatta._wire.values import Bare, Packed, pack, unpack
from yatta._worker.mounts import Function, Functions
from yatta._worker.script import ScriptError

Reply = tuple[int, bytes | SharedBuffer]

_ROOM_FOR_ERRORS = 1 << 16  # so that a small payload limit does not cost errors their type


def invoke(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """The border between Yatta's code and a handler's. Its caller catches everything."""
    return function(*args, **kwargs)


def invoke_each(function: Function, chunk: Iterable[tuple[Any, ...]]) -> list[Any]:
    return [invoke(function, args, {}) for args in chunk]


def in_handler(frame: FrameType | None) -> bool:
    """Whether an exception raised in this frame would unwind nothing but a handler."""
    while frame is not None and frame.f_code is not invoke.__code__:
        if str(frame.f_globals.get("__name__")).startswith("yatta."):
            return False
        frame = frame.f_back
    return frame is not None


def adopt_context(extras: Extras, target: Target) -> None:
    """Set what the caller had set. The current context must be this task's own."""
    try:
        for module, name, value in pickle.loads(extras.context) if extras.context else ():
            getattr(importlib.import_module(module), name).set(value)
    except BaseException as error:
        what = f"The context of {target[1]}"
        raise values.cannot_cross(what, "set in the worker", error) from error
    if extras.trace:
        from yatta._worker import spans  # only now, because it imports OpenTelemetry

        spans.join(extras.trace)


class Codec:
    """Turns an order into a call, and its outcome into a reply."""

    def __init__(self, max_payload_bytes: int) -> None:
        self.functions = Functions()
        self._limit = max_payload_bytes

    def load(self, target: Target, payload: Bare | Packed) -> tuple[Function, Any, dict[str, Any]]:
        what = "The function"
        try:
            function = self.functions[target]
            what = "An argument of"
            args, kwargs = (payload, {}) if isinstance(payload, tuple) else unpack(payload)
        except ScriptError as error:
            raise MountError(str(error), graph_id=target[0]) from error.__cause__
        except HandlerNotFoundError:
            raise
        except BaseException as error:
            step = "unpickled in the worker"
            raise values.cannot_cross(f"{what} {target[1]}", step, error) from error
        return function, args, kwargs

    def pack(self, value: Any, what: str, target: Target) -> bytes | SharedBuffer:
        try:
            return pack(value, self._limit, (value,))
        except BaseException as error:
            raise self._explain(value, f"{what} of {target[1]}", error) from None

    def result(self, target: Target, result: Any) -> Reply:
        try:
            return RESULT, pack(result, self._limit, (result,))
        except BaseException as error:
            return self.error(self._explain(result, f"The result of {target[1]}", error))

    def error(self, error: BaseException) -> Reply:
        return RAISED, exceptions.pack(error, self._limit + _ROOM_FOR_ERRORS)

    def _explain(self, value: Any, what: str, error: BaseException) -> PayloadError:
        if isinstance(error, TooLargeError):
            return values.too_large(what, error, self._limit)
        if inspect.isgenerator(value) or inspect.isasyncgen(value):
            return PayloadError(
                f"{what} is a generator, which cannot cross. To get its items, use "
                "`async with runtime.stream(function, ...) as items`."
            )
        return values.cannot_cross(f"{what} ({type(value).__name__})", "pickled", error)
