"""Arguments and results, and the explanation when one cannot cross."""

from __future__ import annotations

import pickle
from pickle import dumps, loads
from typing import Any

from yatta._errors import PayloadError
from yatta._wire import shared_buffers
from yatta._wire.shared_buffers import LARGE_BYTES, SharedBuffer, TooLargeError

# A pickle, a parcel, or the contents of a parcel. None is a parcel that was lost on the way.
Packed = bytes | SharedBuffer | None
# Small scalar arguments. They can neither change nor fail to cross, so they share a batch's pickle.
Bare = tuple[Any, ...]

PROTOCOL = 5
_PICKLE_START = pickle.PROTO[0]
_FLAT = frozenset({bytes, bytearray, str})
# Not bytes: a batch's calls would share one object, and native code does write into them.
_SCALARS = frozenset({str, int, float, bool, type(None)})
_MOST_BARE_BYTES = 1 << 10
_ADVICE = "Pass plain data, or objects whose classes can be imported by name."


class _NeedsSharedBuffer(BaseException):
    """Cuts the quick way short. No `__reduce__` will mistake it for an error of its own."""


def _keep_if_small(buffer: pickle.PickleBuffer) -> bool:
    with memoryview(buffer) as view:
        if view.nbytes >= LARGE_BYTES or view.readonly:
            raise _NeedsSharedBuffer
    return True


def pack(value: Any, max_bytes: int, parts: tuple[Any, ...]) -> bytes | SharedBuffer:
    """`parts` are worth a glance first: pickle would copy a huge `bytes` before we saw its size."""
    for part in parts:
        if type(part) in _FLAT and len(part) >= LARGE_BYTES:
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
) -> Bare | bytes | SharedBuffer:
    if not kwargs:
        size = 0
        for arg in args:
            if type(arg) not in _SCALARS:
                break
            size += arg.__sizeof__()
        else:
            if size <= _MOST_BARE_BYTES and 2 * size < max_bytes:  # UTF-8 can double a text
                return args
    return pack((args, kwargs), max_bytes, args)


def unpack(packed: Packed) -> Any:
    if type(packed) is bytes and packed[0] == _PICKLE_START:
        return loads(packed)
    return shared_buffers.unpack(packed)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {text_of(error)}"


def text_of(error: BaseException) -> str:
    try:
        return str(error)
    except BaseException:
        return "<its __str__ failed>"


def cannot_cross(what: str, step: str, error: BaseException) -> PayloadError:
    failure = PayloadError(f"{what} could not be {step}: {describe(error)}. {_ADVICE}")
    failure.__cause__ = error
    return failure


def too_large(what: str, error: TooLargeError, limit: int) -> PayloadError:
    return PayloadError(
        f"{what} came to {error} bytes or more, and max_payload_bytes is {limit}. "
        "Raise the limit, or pass the name of a file instead."
    )


def blame_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """Name the argument that cannot be pickled. Only a call that has failed pays for this."""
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
