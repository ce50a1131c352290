"""Cuts a batch of messages into pieces that Ray carries inside a call.

Ray puts an argument or a result of over 100 KiB in its object store, and to fetch it from another
node takes tens of milliseconds. But one call may carry many smaller ones, up to 10 MiB in all.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterable
from typing import Any

from yatta._wire.pickling import PROTOCOL

# A worker's number, the name of a method, and its arguments. A request from the host names a method
# of `LocalProcess`, or "spawn". An event for the host names a method of `RemoteProcess`.
Message = tuple[Any, ...]

# These are a little under Ray's `max_direct_call_object_size` and `task_rpc_inlined_bytes_limit`.
_PIECE_BYTES = 100_000
_MAX_INLINE_BYTES = 10_000_000


def split(messages: list[Message]) -> list[bytes]:
    """Pickle a batch. One that is too large for a call stays whole, for the object store."""
    data = pickle.dumps(messages, PROTOCOL)
    if len(data) > _MAX_INLINE_BYTES:
        return [data]
    return [data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES)]


def join(pieces: Iterable[bytes]) -> list[Message]:
    messages: list[Message] = pickle.loads(b"".join(pieces))
    return messages
