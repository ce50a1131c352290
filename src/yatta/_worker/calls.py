"""The parts of running a task that both kinds of worker share."""

from __future__ import annotations

import inspect
import pickle
import sys
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any, TypeVar

from yatta._errors import HandlerNotFoundError, MountError, PayloadError, TaskInterrupted
from yatta._wire import exceptions, values
from yatta._wire.chunks import Failed
from yatta._wire.frames import RAISED, RESULT
from yatta._wire.handlers import Function
from yatta._wire.shared_buffers import SharedBuffer, TooLargeError
from yatta._wire.specs import Extras, Target, TargetView
from yatta._wire.values import Packed, pack, unpack
from yatta._worker.imports import is_ours
from yatta._worker.script import ScriptError

F = TypeVar("F", bound=Function)
Reply = tuple[int, bytes | SharedBuffer]  # a frame's kind and its body

# A pickled exception may exceed the payload limit by this much. Otherwise a small limit would turn
# every exception into a RemoteError.
_ERROR_SLACK_BYTES = 1 << 16
_MAX_SCALAR_BYTES = 1 << 13
_PACKED_NONE = pickle.dumps(None)


_boundaries: set[CodeType] = set()


def handler_boundary(function: F) -> F:
    """Mark a function whose stack frame is where Yatta's code ends and a handler's begins.

    An interrupt can be raised at any point in it, so its caller must catch every exception.
    """
    _boundaries.add(function.__code__)
    return function


@handler_boundary
def invoke(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


@handler_boundary
def invoke_each(function: Function, chunk: Iterable[Any], spread: bool) -> list[Any]:
    """Run one chunk of an executor's `map`. With `spread`, each item is a tuple of arguments."""
    results = []
    for item in chunk:  # a comprehension would have a frame of its own
        results.append(function(*item) if spread else function(item))
    return results


def in_handler(frame: FrameType | None) -> bool:
    """Whether it is safe to raise an interrupt in this frame.

    It is if the frame was reached through a boundary, with none of Yatta's own code in between.
    """
    while frame is not None and frame.f_code not in _boundaries:
        if is_ours(frame):
            return False
        frame = frame.f_back
    return frame is not None


def called_from_handler() -> bool:
    """Whether it is safe for the code of Yatta's that is running now to raise an interrupt."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code not in _boundaries and is_ours(frame):
        frame = frame.f_back
    return in_handler(frame)


def handler_name(target: Target) -> str:
    return TargetView(*target).handler


def drop_tracebacks(error: BaseException) -> None:
    """Free the frames of a failed task, and so its arguments, without waiting for the collector.

    An exception and its frames often refer to each other. The collector counts objects and not
    bytes, so it can leave hundreds of large arguments in such cycles.
    """
    pending: list[BaseException | None] = [error]
    while pending:
        if (each := pending.pop()) is not None and each.__traceback__ is not None:
            BaseException.with_traceback(each, None)
            pending += each.__cause__, each.__context__
            if isinstance(each, BaseExceptionGroup):
                pending += each.exceptions


def restore_context(extras: Extras, target: Target) -> None:
    """Restore the caller's context variables and trace.

    The current `contextvars` context must be this task's own, because nothing is reset afterwards.
    """
    try:
        for module, name, value in pickle.loads(extras.context) if extras.context else ():
            # Unlike `import_module`, this shows `imports` that the importer is Yatta.
            getattr(__import__(module, fromlist=[name]), name).set(value)
    except BaseException as error:
        what = f"The context of {handler_name(target)}"
        raise values.cannot_cross(what, "set in the worker", error) from error
    if extras.trace:
        from yatta._worker import spans  # imported late, because it imports OpenTelemetry

        spans.join(extras.trace)


class FunctionCache(dict[Target, Function]):
    """Maps each target to its function, which is looked up or unpickled on first use."""

    def __init__(self) -> None:
        super().__init__()
        self.handlers: dict[str, dict[str, Function]] = {}  # of each mounted subsystem

    def __missing__(self, target: Target) -> Function:
        graph_id, name, pickled = target
        if pickled is not None:
            function: Function = pickle.loads(pickled)
        elif name in (handlers := self.handlers[graph_id]):
            function = handlers[name]
        else:  # the module defines other names here than it did in the first worker
            raise HandlerNotFoundError(
                f"{graph_id} no longer has {name!r}. Its handlers are: {', '.join(handlers)}."
            )
        self[target] = function
        return function


class Codec:
    """Turns a request into a call, and the call's outcome into a reply."""

    def __init__(self, max_payload_bytes: int) -> None:
        self.functions = FunctionCache()
        self.max_payload_bytes = max_payload_bytes
        # A smaller scalar needs no pickle of its own. A string can take twice the space in UTF-8.
        self.max_scalar_bytes = min(_MAX_SCALAR_BYTES, max_payload_bytes) // 2

    def load(self, target: Target, payload: Packed) -> tuple[Function, Any, dict[str, Any]]:
        """Find a request's function, and unpickle its positional and keyword arguments."""
        what = "The function"
        try:
            function = self.functions[target]
            what = "An argument of"
            args, kwargs = unpack(payload)
        except ScriptError as error:
            raise MountError(str(error), graph_id=TargetView(*target).graph_id) from error.__cause__
        except HandlerNotFoundError:
            raise
        except BaseException as error:
            raise _cannot_load(what, target, error) from error
        return function, args, kwargs

    def load_item(self, target: Target, packed: bytes) -> Any:
        try:
            return unpack(packed)
        except TaskInterrupted:
            raise
        except BaseException as error:
            raise _cannot_load("An argument of", target, error) from error

    def pack(self, value: Any, what: str, target: Target) -> bytes | SharedBuffer:
        """Pack a value, or raise a `PayloadError` that calls it `what`."""
        try:
            return pack(value, self.max_payload_bytes)
        except TaskInterrupted:
            raise
        except BaseException as error:
            failure = self._cannot_pack(what, target, value, error)
            raise failure from failure.__cause__

    def result(self, target: Target, result: Any) -> Reply:
        """The reply for a handler that returned. It is an error if the result cannot be sent."""
        try:
            return RESULT, pack(result, self.max_payload_bytes)
        except BaseException as error:
            return self.error(self._cannot_pack("The result", target, result, error))

    def error(self, error: BaseException) -> tuple[int, bytes]:
        """The reply for a handler that raised."""
        packed = exceptions.pack(error, self.max_payload_bytes + _ERROR_SLACK_BYTES)
        drop_tracebacks(error)
        return RAISED, packed

    def failed(self, error: BaseException) -> Failed:
        """The entry for a call of a chunk or a batch that raised."""
        return Failed(self.error(error)[1])

    def stopped(self, error: BaseException | None) -> Reply:
        """The reply for a task whose call has ended. Nobody will read it, so it is made cheap."""
        if error is not None:
            drop_tracebacks(error)
        return RESULT, _PACKED_NONE

    def _cannot_pack(
        self, what: str, target: Target, value: Any, error: BaseException
    ) -> PayloadError:
        """Build the error that says why a value could not be packed, and what to try."""
        what = f"{what} of {handler_name(target)}"
        if isinstance(error, TooLargeError):
            return values.too_large(what, error, self.max_payload_bytes)
        if inspect.isgenerator(value) or inspect.isasyncgen(value):
            return PayloadError(
                f"{what} is a generator, which cannot cross. To get its items, use "
                "`async with runtime.stream(function, ...) as items`."
            )
        return values.cannot_cross(f"{what} ({type(value).__name__})", "pickled", error)


def _cannot_load(what: str, target: Target, error: BaseException) -> PayloadError:
    what = f"{what} {handler_name(target)}"
    return values.cannot_cross(what, "unpickled in the worker", error)
