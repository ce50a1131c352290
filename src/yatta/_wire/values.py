"""Pickles arguments and results, and builds the error when one cannot be sent or loaded."""

from __future__ import annotations

import pickle
from pickle import dumps, loads
from typing import Any

from yatta._errors import PayloadError
from yatta._wire import pickling, shared_buffers
from yatta._wire.pickling import PROTOCOL, GuardedPickler, Loader, Pieces
from yatta._wire.shared_buffers import LARGE_BYTES, SharedBuffer, TooLargeError

# A value that is ready to send: a pickle, a shared buffer, or a shared buffer's contents as bytes.
# None stands for a shared buffer whose descriptor could not be received.
Packed = bytes | SharedBuffer | None
# Small scalar arguments, left unpacked. They are immutable and always load, so they need no pickle
# of their own, and go inside the one that holds the whole batch of requests.
InlineArgs = tuple[object, ...]
# A call's arguments, in whichever form they travel.
Payload = InlineArgs | Packed

_PICKLE_START = pickle.PROTO[0]
_NUMBERS = frozenset({int, float, bool, type(None)})
# The types that may be inline arguments. `bytes` is left out because the calls in a batch would
# share one object, and native code does write into `bytes`.
SCALARS = _NUMBERS | {str}
_MAX_INLINE_BYTES = 1 << 10
_ADVICE = "Pass plain data, or objects whose classes can be imported by name."


class _LargeBuffers(list[pickle.PickleBuffer]):
    """The buffers that are left out of a pickle, so that each is copied only once."""

    def sort_out(self, buffer: pickle.PickleBuffer) -> bool:
        """Pickle's `buffer_callback`. True keeps the buffer inside the pickle."""
        if buffer.raw().nbytes < LARGE_BYTES:
            return True
        self.append(buffer)
        return False


def pack(value: Any, max_bytes: int) -> bytes | SharedBuffer:
    """Pickle a value, into a shared buffer if it is large. Raise `TooLargeError` past the limit."""
    if type(value) in _NUMBERS:
        data = dumps(value, PROTOCOL)
    else:
        pieces, buffers = Pieces(), _LargeBuffers()
        GuardedPickler(pieces, PROTOCOL, buffer_callback=buffers.sort_out).dump(value)
        if buffers or len(pieces) > 1 or len(data := pieces[0]) >= LARGE_BYTES:
            return shared_buffers.store(pieces, buffers, max_bytes)
    if len(data) > max_bytes:
        raise TooLargeError(len(data))
    return data


def pack_call(
    args: tuple[Any, ...], kwargs: dict[str, Any], max_bytes: int
) -> InlineArgs | bytes | SharedBuffer:
    """Pack a call's arguments, or return `args` as it is if it holds only small scalars."""
    if not kwargs:
        size = 0
        for arg in args:
            if type(arg) not in SCALARS:
                break
            size += arg.__sizeof__()
        else:
            # The size is doubled because a string can take twice the space in UTF-8.
            if size <= _MAX_INLINE_BYTES and 2 * size < max_bytes:
                return args
    return pack((args, kwargs), max_bytes)


def size_of(payload: Payload) -> int:
    """How many bytes a call's arguments take."""
    if isinstance(payload, tuple):
        return sum(arg.__sizeof__() for arg in payload)
    return 0 if payload is None else len(payload)


def unpack(packed: Packed, load: Loader = loads) -> Any:
    if type(packed) is bytes and packed[0] == _PICKLE_START:
        return load(packed)
    data, *buffers = shared_buffers.sections_of(packed)
    return load(data, buffers=buffers)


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
        pickling.dumps(value)
    except (Exception, SystemExit):
        return False
    return True
