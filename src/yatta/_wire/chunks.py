"""How the outcomes of a map's chunk or of a batch cross: as a list with an *entry* for each call.

An entry is a scalar as it is, a pickle of its own, or `Failed`, so that a value that cannot cross
fails only its own call. The items of a chunk go to the worker as entries too.

A chunk is one call, and its list is that call's result. The calls of a batch each have a payload
limit of their own, so their list may be too large for one frame. It goes in ITEM frames instead.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pickle import dumps, loads
from typing import Any, NamedTuple

from yatta._wire.pickling import PROTOCOL
from yatta._wire.shared_buffers import LARGE_BYTES, SharedBuffer
from yatta._wire.values import Packed

# A larger pickle costs more to copy into the list, and out again, than to send in its own frame.
_MAX_LISTED_BYTES = 1 << 14


class Failed(NamedTuple):
    """The entry of a call that raised. With no `error`, the host could not pickle the item."""

    error: bytes | None = None


class ChunkResult(NamedTuple):
    entries: list[object]
    is_plain: bool  # whether every entry is a scalar, and so needs no unpacking
    seconds: float
    size_bytes: int  # roughly


def to_frames(entries: list[Any]) -> Iterator[bytes | SharedBuffer]:
    """The bodies of a batch's ITEM frames: a part of the list, its large pickles, and so on.

    An empty pickle in the list stands for the next of those that follow it.
    """
    listed, large, size_bytes = [], list[Any](), 0
    for count, entry in enumerate(entries, 1):
        content = entry.error if type(entry) is Failed else entry
        if type(content) is SharedBuffer or content.__sizeof__() > _MAX_LISTED_BYTES:
            large.append(content)
            content = b""
        listed.append(Failed(content) if type(entry) is Failed else content)
        size_bytes += content.__sizeof__()
        if size_bytes > LARGE_BYTES or count == len(entries):
            yield dumps(listed, PROTOCOL)
            yield from large
            listed, large, size_bytes = [], [], 0


def from_frames(bodies: Iterable[Any]) -> Iterator[tuple[bool, Packed] | object]:
    """For each call: its result if that is a scalar, or else whether it raised and its pickle."""
    rest = iter(bodies)
    for body in rest:
        for entry in loads(body):
            if type(entry) is Failed:
                yield True, entry.error or next(rest)
            else:
                yield (False, entry or next(rest)) if type(entry) is bytes else entry
