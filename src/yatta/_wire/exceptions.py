"""Carries a handler's exception to its caller: as its own type if possible, else as RemoteError."""

from __future__ import annotations

import pickle
import traceback
from contextlib import suppress
from typing import Any

from yatta._errors import RemoteError, WorkerTraceback, rebuild
from yatta._wire.pickling import PROTOCOL, Loader
from yatta._wire.values import text_of

# Longer texts are clipped, so that they always fit within `frames.SLACK_BYTES`.
_MAX_TEXT_CHARS = 50_000


class _WithoutInit:
    """Wraps an exception so that unpickling rebuilds it without calling its `__init__`."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        error = self._error
        state: Any = object.__getstate__(error)
        if isinstance(state, tuple):  # the class has `__slots__`
            attributes, slots = state
            fields = {**(attributes or {}), **slots}
        else:
            fields = state or {}
        return rebuild, (type(error), error.args, fields)


def pack(error: BaseException, max_bytes: int) -> bytes:
    """Pack the type's name, the message and the traceback as text, and a pickle if it fits."""
    kind = type(error)
    name = kind.__qualname__
    if kind.__module__ != "builtins":
        name = f"{kind.__module__}.{name}"
    pickled = _checked_pickle(error)
    if pickled is not None and len(pickled) > max_bytes:
        pickled = None
    parts = clip(name), clip(text_of(error)), clip(_format_traceback(error)), pickled
    return pickle.dumps(parts, PROTOCOL)


def unpack(body: bytes, load: Loader = pickle.loads) -> Exception:
    """Rebuild the exception, or else a `RemoteError`. Its cause is the worker's traceback."""
    type_name, message, trace, pickled = pickle.loads(body)
    cause = WorkerTraceback(trace)
    if pickled is not None:
        with suppress(Exception, SystemExit):
            error = load(pickled)
            if isinstance(error, Exception) and _is_safe_to_raise(error):
                error.__cause__ = cause
                return error
    stand_in = RemoteError(message, type_name=type_name, traceback=trace)
    stand_in.__cause__ = cause
    return stand_in


def _is_safe_to_raise(error: BaseException) -> bool:
    """Whether this exception may be raised in a caller.

    A future refuses StopIteration, and the likes of SystemExit would end the caller's program.
    """
    return isinstance(error, Exception) and not isinstance(error, StopIteration)


def _checked_pickle(error: BaseException) -> bytes | None:
    """A pickle that loads as the same type and, if possible, with the same message.

    Ordinary pickling passes `args` to `__init__`, which many classes reject or format a second
    time. So each form is loaded here as a check, and the second form skips `__init__`.
    """
    if not _is_safe_to_raise(error):
        return None
    message = text_of(error)
    loadable = None
    for form in (error, _WithoutInit(error)):
        with suppress(BaseException):
            pickled = pickle.dumps(form, PROTOCOL)
            copy = pickle.loads(pickled)
            if type(copy) is type(error):
                if text_of(copy) == message:
                    return pickled
                # Keep it as a fallback: the messages may differ only in an object's address.
                loadable = loadable or pickled
    return loadable


def _format_traceback(error: BaseException) -> str:
    """Format the traceback, without the worker's own frames that come before the handler's."""
    trace = error.__traceback__
    while (
        trace and trace.tb_next and trace.tb_frame.f_globals.get("__package__") == "yatta._worker"
    ):
        trace = trace.tb_next
    try:
        return "".join(traceback.format_exception(type(error), error, trace))
    except BaseException:
        return "".join(traceback.format_tb(trace))


def clip(text: str) -> str:
    """Shorten a long text by cutting out its middle."""
    half = _MAX_TEXT_CHARS // 2
    return text if len(text) <= _MAX_TEXT_CHARS else f"{text[:half]} [...] {text[-half:]}"
