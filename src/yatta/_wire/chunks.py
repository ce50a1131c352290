"""A chunk: several items of a map that cross as one task, and their outcomes.

Each entry of either list is a scalar as it is, or else has a pickle of its own, so that a value
that cannot cross fails only its own item.
"""

from __future__ import annotations

from typing import NamedTuple


class Failed(NamedTuple):
    """The entry of an item that raised. With no `error`, the host could not pickle the item."""

    error: bytes | None = None


class ChunkResult(NamedTuple):
    entries: list[object]
    is_plain: bool  # whether every entry is a scalar, and so needs no unpacking
    seconds: float
    size_bytes: int  # roughly
