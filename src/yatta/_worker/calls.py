"""The parts of running a task that both kinds of worker share."""

from __future__ import annotations

from types import FrameType
from typing import Any

from yatta._errors import HandlerNotFoundError, MountError
from yatta._wire import exceptions, values
from yatta._wire.frames import RAISED, RESULT
from yatta._wire.parcels import Parcel, TooLargeError
from yatta._wire.specs import Target
from yatta._wire.values import Packed, pack, unpack
from yatta._worker.handlers import Function, Functions
from yatta._worker.script import ScriptError

Reply = tuple[int, bytes | Parcel]


def invoke(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """The border between Yatta's code and a handler's. Its caller catches everything."""
    return function(*args, **kwargs)


def in_handler(frame: FrameType | None) -> bool:
    """Whether an exception raised in this frame would unwind nothing but a handler."""
    while frame is not None and frame.f_code is not invoke.__code__:
        if str(frame.f_globals.get("__name__")).startswith("yatta."):
            return False
        frame = frame.f_back
    return frame is not None


class Codec:
    """Turns an order into a call, and its outcome into a reply."""

    def __init__(self, max_payload_bytes: int) -> None:
        self.functions = Functions()
        self._limit = max_payload_bytes

    def load(self, target: Target, payload: Packed) -> tuple[Function, Any, dict[str, Any]]:
        what = "The function"
        try:
            function = self.functions[target]
            what = "An argument of"
            args, kwargs = unpack(payload)
        except ScriptError as error:
            raise MountError(str(error), graph_id=target[0]) from error.__cause__
        except HandlerNotFoundError:
            raise
        except BaseException as error:
            step = "unpickled in the worker"
            raise values.cannot_cross(f"{what} {target[1]}", step, error) from error
        return function, args, kwargs

    def result(self, target: Target, result: Any) -> Reply:
        try:
            return RESULT, pack(result, self._limit, (result,))
        except TooLargeError as error:
            return self.error(values.too_large(f"The result of {target[1]}", error, self._limit))
        except BaseException as error:
            what = f"The result of {target[1]} ({type(result).__name__})"
            return self.error(values.cannot_cross(what, "pickled", error))

    def error(self, error: BaseException) -> Reply:
        return RAISED, exceptions.pack(error, self._limit + _ROOM_FOR_ERRORS)


_ROOM_FOR_ERRORS = 1 << 16  # so that a small payload limit does not cost errors their type
