"""Packs arguments and results, and builds the error when one cannot be sent or loaded."""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Callable
from contextlib import suppress
from pickle import dumps, loads
from typing import Any, TypeVar

from yatta._errors import PayloadError
from yatta._wire import shared_buffers
from yatta._wire.by_value import NAME_ERRORS, ValuePickler, WithAttachments
from yatta._wire.pickling import PROTOCOL, GuardedPickler, Loader, Pieces
from yatta._wire.plain import decode_plain, encode_plain, encode_plain_call, is_plain
from yatta._wire.segments import Shared, segment_of
from yatta._wire.shared_buffers import LARGE_BYTES, SharedBuffer, TooLargeError

# A value that is ready to send: a plain encoding, a pickle, a shared buffer, or a shared buffer's
# contents as bytes. None stands for a shared buffer whose descriptor could not be received.
Packed = bytes | SharedBuffer | None
# A call's packed arguments. Attachments stay behind in the host.
Payload = Packed | WithAttachments

T = TypeVar("T")

_PICKLE_START = pickle.PROTO[0]
# These are immutable and always load, so a chunk or a batch need not pack each by itself. `bytes`
# is left out because its calls would share one object, and native code does write into `bytes`.
SCALARS = frozenset({int, float, bool, type(None), str})
_ADVICE = "Pass plain data, or objects that can be pickled."


class _LargeBuffers(list[pickle.PickleBuffer]):
    """The buffers that are left out of a pickle, so that each is copied only once."""

    def sort_out(self, buffer: pickle.PickleBuffer) -> bool:
        """Pickle's `buffer_callback`. True keeps the buffer inside the pickle."""
        if buffer.raw().nbytes < LARGE_BYTES:
            return True
        self.append(buffer)
        return False


def _pack_by_value(
    value: Any, max_bytes: int, attachments: list[object] | None = None
) -> bytes | SharedBuffer:
    pieces, buffers = Pieces(), _LargeBuffers()
    pickler = ValuePickler(pieces, PROTOCOL, buffer_callback=buffers.sort_out)
    pickler.attachments, pickler.is_reply = attachments, attachments is None
    pickler.dump(value)
    return shared_buffers.store(pieces, buffers, max_bytes)


def _pack_with_attachments(value: Any, max_bytes: int) -> bytes | SharedBuffer | WithAttachments:
    attachments: list[object] = []
    packed = _pack_by_value(value, max_bytes, attachments)
    return WithAttachments(packed, attachments) if attachments else packed


def pack(
    value: Any,
    max_bytes: int,
    fallback: Callable[[Any, int], T] = _pack_by_value,  # type: ignore[assignment]
) -> bytes | SharedBuffer | T:
    """Pack a value, into a shared buffer if it is large. Raise `TooLargeError` past the limit.

    `fallback` takes a value that holds something with no name. The default one is for replies.
    """
    if (data := encode_plain(value, max_bytes)) is not None:
        return data
    return _pickle(value, max_bytes, fallback)


def _pickle(
    value: Any, max_bytes: int, fallback: Callable[[Any, int], T]
) -> bytes | SharedBuffer | T:
    pieces, buffers = Pieces(), _LargeBuffers()
    try:
        GuardedPickler(pieces, PROTOCOL, buffer_callback=buffers.sort_out).dump(value)
    except NAME_ERRORS:
        pieces.clear()
    if not pieces:  # outside the handler, so that a failure is not chained to the first one
        return fallback(value, max_bytes)
    data: bytes = pieces[0]
    if buffers or len(pieces) > 1 or len(data) >= LARGE_BYTES:
        return shared_buffers.store(pieces, buffers, max_bytes)
    if len(data) > max_bytes:
        raise TooLargeError(len(data))
    return data


def pack_item(item: object, max_bytes: int) -> bytes | WithAttachments:
    """Pack an argument that will travel inside a call's own pickle."""
    packed = pack(item, max_bytes, _pack_with_attachments)
    if isinstance(packed, WithAttachments):
        return WithAttachments(bytes(packed.payload), packed.attachments)
    return bytes(packed)


def pack_call(args: tuple[Any, ...], kwargs: dict[str, Any], max_bytes: int) -> Payload:
    if (data := encode_plain_call(args, kwargs, max_bytes)) is not None:
        return data
    if not kwargs and Shared in map(type, args) and (packed := _pack_with_shared(args, max_bytes)):
        return packed
    return _pickle((args, kwargs), max_bytes, _pack_with_attachments)


def _pack_with_shared(args: tuple[Any, ...], max_bytes: int) -> WithAttachments | None:
    """Among scalars, a `Shared` needs none of the slow pickler's care."""
    if not all(type(arg) is Shared or type(arg) in SCALARS for arg in args):
        return None
    sent = tuple([segment_of(arg) if type(arg) is Shared else arg for arg in args])
    if len(data := dumps((sent, {}), PROTOCOL)) > min(max_bytes, LARGE_BYTES):
        return None
    return WithAttachments(data, [each for each in sent if type(each) not in SCALARS])


def size_of(payload: Payload) -> int:
    """How many bytes a call's arguments take."""
    if isinstance(payload, WithAttachments):
        payload = payload.payload
    return 0 if payload is None else len(payload)


def unpack(packed: Packed, load: Loader = loads) -> Any:
    if type(packed) is bytes and is_plain(packed):
        return decode_plain(packed)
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
    advice = _ADVICE
    if type(error).__module__ == "django.core.exceptions" and (
        type(error).__name__ == "AppRegistryNotReady" or "settings are not configured" in str(error)
    ):
        advice = "Django is not set up there. " + (
            'Set DJANGO_SETTINGS_MODULE, and give the runtime preload=["yatta.django.setup"].'
            if step.endswith("in the worker")
            else "Call django.setup() first."
        )
    failure = PayloadError(f"{what} could not be {step}: {describe(error).rstrip('.')}. {advice}")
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


def blame_variable(function: Any) -> str | None:
    """Name the global or enclosing variable of a function that cannot be pickled."""
    with suppress(TypeError, ValueError):
        found = inspect.getclosurevars(function)
        for name, value in (*found.nonlocals.items(), *found.globals.items()):
            # In a closure, since a module can cross only as a part of a function.
            if value is not function and not can_pickle(lambda: value):  # noqa: B023
                return f"The variable {name!r} ({type(value).__name__})"
    return None


def can_pickle(value: Any) -> bool:
    pickler = ValuePickler(Pieces(), PROTOCOL)
    pickler.attachments = []
    try:
        pickler.dump(value)
    except (Exception, SystemExit):
        return False
    return True
