"""Pickles arguments and results, and builds the error when one cannot be sent or loaded."""

from __future__ import annotations

import pickle
from pickle import dumps, loads
from typing import Any

from yatta._errors import PayloadError
from yatta._wire import shared_buffers
from yatta._wire.shared_buffers import LARGE_BYTES, SharedBuffer, TooLargeError

# A value that is ready to send: a pickle, a shared buffer, or a shared buffer's contents as bytes.
# None stands for a shared buffer whose descriptor could not be received.
Packed = bytes | SharedBuffer | None
# Small scalar arguments, left unpacked. They are immutable and always load, so they need no pickle
# of their own, and go inside the one that holds the whole batch of requests.
InlineArgs = tuple[object, ...]
# A call's arguments, in whichever form they travel.
Payload = InlineArgs | Packed

PROTOCOL = 5
_PICKLE_START = pickle.PROTO[0]
_BYTES_AND_TEXT = frozenset({bytes, bytearray, str})
# The types that may be inline arguments. `bytes` is left out because the calls in a batch would
# share one object, and native code does write into `bytes`.
_SCALARS = frozenset({str, int, float, bool, type(None)})
_MAX_INLINE_BYTES = 1 << 10
_ADVICE = "Pass plain data, or objects whose classes can be imported by name."


class _NeedsSharedBuffer(BaseException):
    """Aborts ordinary pickling, because the value holds a buffer that is large or read-only.

    It is a `BaseException` so that no `__reduce__` mistakes it for an error of its own.
    """


def _keep_if_small(buffer: pickle.PickleBuffer) -> bool:
    """Pickle's `buffer_callback`: keep a small, writable buffer inside the pickle."""
    with memoryview(buffer) as view:
        if view.nbytes >= LARGE_BYTES or view.readonly:
            raise _NeedsSharedBuffer
    return True


def pack(value: Any, max_bytes: int, parts: tuple[Any, ...]) -> bytes | SharedBuffer:
    """Pickle a value, into a shared buffer if it is large. Raise `TooLargeError` above `max_bytes`.

    `parts` are the objects in `value` whose length to check before pickling. Otherwise pickle would
    copy a huge `bytes` before we saw its size.
    """
    for part in parts:
        if type(part) in _BYTES_AND_TEXT and len(part) >= LARGE_BYTES:
            return shared_buffers.pack(value, max_bytes)
    try:
        data = dumps(value, PROTOCOL, buffer_callback=_keep_if_small)
    except _NeedsSharedBuffer:
        pass
    else:
        if len(data) > max_bytes:
            raise TooLargeError(len(data))
        return data if len(data) < LARGE_BYTES else shared_buffers.wrap(data)
    return shared_buffers.pack(value, max_bytes)


def pack_call(
    args: tuple[Any, ...], kwargs: dict[str, Any], max_bytes: int
) -> InlineArgs | bytes | SharedBuffer:
    """Pack a call's arguments, or return `args` as it is if it holds only small scalars."""
    if not kwargs:
        size = 0
        for arg in args:
            if type(arg) not in _SCALARS:
                break
            size += arg.__sizeof__()
        else:
            # The size is doubled because a string can take twice the space in UTF-8.
            if size <= _MAX_INLINE_BYTES and 2 * size < max_bytes:
                return args
    return pack((args, kwargs), max_bytes, args)


def unpack(packed: Packed) -> Any:
    if type(packed) is bytes and packed[0] == _PICKLE_START:
        return loads(packed)
    return shared_buffers.unpack(packed)


def describe(error: BaseException) -> str:
    """The exception's type and message, as in the last line of a traceback."""
    return f"{type(error).__name__}: {text_of(error)}"


def text_of(error: BaseException) -> str:
    """`str(error)`, or a placeholder if that raises."""
    try:
        return str(error)
    except BaseException:
        return "<its __str__ failed>"


def cannot_cross(what: str, step: str, error: BaseException) -> PayloadError:
    """The error for a value that failed at `step`, on its way to or from a worker."""
    failure = PayloadError(f"{what} could not be {step}: {describe(error)}. {_ADVICE}")
    failure.__cause__ = error
    return failure


def too_large(what: str, error: TooLargeError, limit: int) -> PayloadError:
    return PayloadError(
        f"{what} came to {error} bytes or more, and max_payload_bytes is {limit}. "
        "Raise the limit, or pass the name of a file instead."
    )


def blame_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """Name the argument that cannot be pickled. This is slow: call it only after a failure."""
    for label, value in (*enumerate(args, 1), *kwargs.items()):
        if not can_pickle(value):
            return f"Argument {label!r} ({type(value).__name__})"
    return "The arguments"


def can_pickle(value: Any) -> bool:
    try:
        pickle.dumps(value, PROTOCOL)
    except Exception:
        return False
    return True
