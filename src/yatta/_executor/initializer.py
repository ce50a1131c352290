"""Packs an executor's initializer and `initargs`, once, for all the workers that it will ever have.

_worker/initializer.py is the other side.
"""

from __future__ import annotations

import _thread
import os
import pickle
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from multiprocessing import context, current_process
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace
from typing import Any

from yatta._platform import fill_standard_streams
from yatta._wire import by_value, segments, shared_buffers, values
from yatta._wire.by_value import ValuePickler
from yatta._wire.pickling import PROTOCOL, Pieces
from yatta._wire.segments import Segment, Shared
from yatta._wire.shared_buffers import LARGE_BYTES, SharedBuffer
from yatta._wire.specs import Inheritance
from yatta._worker.initializer import InheritedDescriptor, Stored, inherit_shared, initialize

_MAPPED_BYTES = 1 << 10  # a buffer of this size is mapped by each worker, and not copied
# The search for plain data enters only containers and objects with few parts, and only so far.
_MAX_PARTS = 32
_MAX_DEPTH = 3


class Initializer:
    """Owns what the workers inherit, and lets go of it when it is freed.

    `multiprocessing` pickles its locks and pipes only for a process that it is starting. This plays
    that part, with `duplicate_for_child` and `DupFd`.
    """

    DupFd = InheritedDescriptor

    def __init__(self, function: Callable[..., object] | None, args: Iterable[Any]) -> None:
        if not (function is None or callable(function)):
            raise TypeError("initializer must be a callable")
        self._descriptors: list[int] = []
        self._owner = ExitStack()
        weakref.finalize(self, self._owner.close).atexit = False
        self._in_use: list[object] = []  # or a lock would lose its name, and a value its memory
        stored = None
        if function is not None:
            try:
                stored = self._store(function, tuple(args))
            except Exception as error:
                self._owner.close()
                raise values.cannot_cross(
                    "The initializer or initargs", "pickled", error
                ) from error
        self.hook = pickle.dumps(partial(initialize, bytes(current_process().authkey), stored))
        file = stored.number if isinstance(stored, InheritedDescriptor) else None
        self.inheritance = Inheritance(tuple(self._descriptors), file)

    def duplicate_for_child(self, descriptor: int) -> int:
        """The program may close its own, and workers that start later need it all the same."""
        self._descriptors.append(duplicate := os.dup(descriptor))
        self._owner.callback(os.close, duplicate)
        return duplicate

    def _store(self, function: Callable[..., object], args: tuple[Any, ...]) -> Stored:
        fill_standard_streams()
        by_value.note_script()
        pieces, buffers = Pieces(), list[pickle.PickleBuffer]()

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            if is_mapped := buffer.raw().nbytes >= _MAPPED_BYTES:
                buffers.append(buffer)
            return not is_mapped

        pickler = _InheritingPickler(pieces, PROTOCOL, buffer_callback=stays_in_pickle)
        pickler.initializer, pickler.in_use = self, self._in_use
        pickler.attachments = pickler.originals = self._in_use
        pickler.dump(list(_find_plain_data(args, _MAX_DEPTH)))
        earlier = context.get_spawning_popen()
        context.set_spawning_popen(self)  # type: ignore[arg-type]
        try:
            pickler.dump((function, args))
        finally:
            context.set_spawning_popen(earlier)
        if sum(memoryview(each).nbytes for each in (*pieces, *buffers)) < LARGE_BYTES:
            return [b"".join(pieces), *(bytes(each.raw()) for each in buffers)]
        stored = shared_buffers.store(pieces, buffers, sys.maxsize)
        if isinstance(stored, SharedBuffer):
            return InheritedDescriptor(self.duplicate_for_child(stored.descriptor))
        return stored


class _InheritingPickler(ValuePickler):
    initializer: Initializer
    in_use: list[object]
    _relatives: Any = None

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is _thread.RLock:  # tqdm's lock has one beside its lock for processes
            return threading.RLock, ()
        if kind is Shared:
            self.in_use.append(segment := segments.segment_of(value))
            return inherit_shared, tuple(map(self._pass_on, segments.with_nested([segment])))
        if any(_is_multiprocessing(base) for base in kind.__mro__):
            self.in_use.append(value)
            locks = sys.modules.get("multiprocessing.synchronize")
            if locks and isinstance(value, locks.SemLock) and value._semlock.name is None:
                return self._reduce_unnamed_lock(value)
        reducer = _reducer_of(value) or super().reducer_override
        return reducer(value)

    def _pass_on(self, segment: Segment) -> tuple[int, InheritedDescriptor | bytes]:
        if segment.file is None:
            return segment.id, bytes(segment)
        descriptor = self.initializer.duplicate_for_child(segment.file.descriptor)
        return segment.id, InheritedDescriptor(descriptor)

    def _reduce_unnamed_lock(self, lock: Any) -> Any:
        from yatta._wire import semaphores  # imported late, because some systems have none

        self._relatives = self._relatives or semaphores.Relatives()
        file = self.initializer.duplicate_for_child(semaphores.descriptor_of(lock, self._relatives))
        kind, max_value = lock._semlock.kind, lock._semlock.maxvalue
        return semaphores.rebuild, (type(lock), kind, max_value, InheritedDescriptor(file))


def _is_multiprocessing(definition: object) -> bool:
    return str(getattr(definition, "__module__", "")).startswith("multiprocessing.")


def _reducer_of(value: object) -> Any:
    """How `multiprocessing` passes this, if it is a pipe, a socket or shared memory."""
    if type(type(value)).__hash__ is None or callable(value):
        return None
    reducer: Any = ForkingPickler._extra_reducers.get(type(value))  # type: ignore[attr-defined]
    if not _is_multiprocessing(reducer):  # PyTorch's would move the host's tensors
        return None
    # It is registered for a whole ctypes class, of which only some instances are shared.
    is_private = reducer.__name__ == "reduce_ctype" and not hasattr(value, "_wrapper")
    return None if is_private else reducer


def _find_plain_data(parts: Iterable[object], depth: int) -> Iterator[object]:
    """Yield the built-in data in these. The fork server loads it once, for all its workers."""
    for part in parts:
        if _is_plain_data(part):
            yield part
        elif depth and len(inner := _parts_of(part)) <= _MAX_PARTS:
            yield from _find_plain_data(inner, depth - 1)


def _parts_of(value: object) -> Collection[object]:
    """What pickle will store of it. A class with pickling of its own may store anything."""
    if type(value) is SimpleNamespace:
        value = vars(value)
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple):
        return value
    hooks = "__reduce_ex__", "__reduce__", "__getstate__"
    if isinstance(value, type) or any(
        getattr(type(value), hook) is not getattr(object, hook) for hook in hooks
    ):
        return ()
    return getattr(value, "__dict__", {}).values()


class _PlainDataPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        raise pickle.PicklingError  # only built-in data never comes here


def _is_plain_data(value: object) -> bool:
    try:
        _PlainDataPickler(SimpleNamespace(write=lambda _: None), PROTOCOL).dump(value)
    except pickle.PicklingError:
        return False
    return True
