"""Loads and calls an executor's initializer. _executor/initializer.py is the host's side.

It comes as two pickles that share a memo. The first holds the plain data in the arguments. To
load that runs none of the app's code, so the fork server does it, and its workers share the pages.
"""

from __future__ import annotations

import multiprocessing
import os
import pickle
from contextlib import suppress
from dataclasses import dataclass

from yatta._wire import segments, shared_buffers, worker_state
from yatta._wire.pickling import _ViewReader
from yatta._wire.shared_buffers import SharedBuffer


@dataclass(frozen=True)
class InheritedDescriptor:
    """Has the same number in the host, the fork server and the workers."""

    number: int

    def detach(self) -> int:
        """How `multiprocessing` asks for a descriptor, which it will then close."""
        return os.dup(self.number)


# The pickles and their buffers: in a shared buffer, as the contents of one, or if small, as a list.
Stored = InheritedDescriptor | bytes | list[bytes]

# This is never freed. To release what its memo holds would write to, and so copy, the shared pages.
_begun_in_fork_server: dict[Stored, pickle.Unpickler] = {}
_inherited_segments: list[segments.Segment] = []


def load_plain_data(descriptor: int) -> None:
    """In the fork server. If this fails, each worker tries again, and reports it."""
    with suppress(Exception):
        stored = InheritedDescriptor(descriptor)
        _begun_in_fork_server[stored] = _begin(stored)


def initialize(authkey: bytes, stored: Stored | None) -> object:
    """The setup hook of an executor's workers."""
    # The key comes first, because a manager's proxy connects as it is unpickled.
    multiprocessing.current_process().authkey = authkey
    if stored is None:
        return None
    begun = _begun_in_fork_server.get(stored) if isinstance(stored, InheritedDescriptor) else None
    return worker_state.run_initializer((begun or _begin(stored)).load)


def inherit_shared(*parts: tuple[int, InheritedDescriptor | bytes]) -> segments.Shared[object]:
    """Load a `Shared` from `initargs`. Its segment comes after those that its value holds."""
    for segment_id, source in parts:
        contents = source if isinstance(source, bytes) else SharedBuffer(source.detach())
        if not (segment := segments.receive(segment_id, contents)).is_own:
            _inherited_segments.append(segment)
    return segments.borrow(segment_id)


def _begin(stored: Stored) -> pickle.Unpickler:
    if isinstance(stored, list):
        data, *buffers = (memoryview(bytearray(each)) for each in stored)
    elif isinstance(stored, bytes):
        data, *buffers = shared_buffers.sections_of(stored)
    else:
        data, *buffers = shared_buffers.sections_of(SharedBuffer(stored.detach()))
    unpickler = pickle.Unpickler(_ViewReader(data), buffers=buffers)
    unpickler.load()
    return unpickler
