"""Carries a handler's exception to its caller: as its own type if possible, and always somehow."""

from __future__ import annotations

import pickle
import traceback
from contextlib import suppress
from typing import Any

from yatta._errors import RemoteError, WorkerTraceback, rebuild
from yatta._wire.values import PROTOCOL, text_of

_LONGEST_TEXT = 50_000  # characters, so that the text always fits in a frame's slack


class _Bare:
    """Pickles as the exception, but is rebuilt without calling its `__init__`."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        error = self._error
        state = object.__getstate__(error)
        fields = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state or {}
        return rebuild, (type(error), error.args, fields)


def pack(error: BaseException, max_bytes: int) -> bytes:
    kind = type(error)
    name = kind.__qualname__
    if kind.__module__ != "builtins":
        name = f"{kind.__module__}.{name}"
    pickled = _faithful_pickle(error)
    if pickled is not None and len(pickled) > max_bytes:
        pickled = None
    parts = clip(name), clip(text_of(error)), clip(_format(error)), pickled
    return pickle.dumps(parts, PROTOCOL)


def unpack(body: bytes) -> Exception:
    type_name, message, trace, pickled = pickle.loads(body)
    cause = WorkerTraceback(trace)
    if pickled is not None:
        with suppress(Exception, SystemExit):
            error = pickle.loads(pickled)
            if isinstance(error, Exception) and _is_safe(error):
                error.__cause__ = cause
                return error
    stand_in = RemoteError(message, type_name=type_name, traceback=trace)
    stand_in.__cause__ = cause
    return stand_in


def _is_safe(error: BaseException) -> bool:
    # A future refuses StopIteration, and the likes of SystemExit would end the caller's program.
    return isinstance(error, Exception) and not isinstance(error, StopIteration)


def _faithful_pickle(error: BaseException) -> bytes | None:
    """Pickle passes `args` to `__init__`, which many classes reject or wrap a second time."""
    if not _is_safe(error):
        return None
    message = text_of(error)
    loadable = None
    for form in (error, _Bare(error)):
        with suppress(BaseException):
            pickled = pickle.dumps(form, PROTOCOL)
            copy = pickle.loads(pickled)
            if type(copy) is type(error):
                if text_of(copy) == message:
                    return pickled
                loadable = loadable or pickled  # its message may just hold an address
    return loadable


def _format(error: BaseException) -> str:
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
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]} [...] {text[-half:]}"
