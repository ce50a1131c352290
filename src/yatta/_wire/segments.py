"""`Shared`, and the segment behind it: a pickled value that crosses to each worker once.

A `Shared` is only a handle. In the host, handles and unfinished calls refer to the segment, and
when the last of them has gone, runtime/_run/sharing.py tells the workers to release theirs. A
call's pickle holds nothing but the segment's id.
"""

from __future__ import annotations

import _thread
import gc
import mmap
import pickle
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Generic, NoReturn, Protocol, Self, TypeVar

from yatta._errors import PayloadError
from yatta._threads import RLock
from yatta._wire import shared_buffers
from yatta._wire.shared_buffers import SharedBuffer

T = TypeVar("T", covariant=True)

_UNLOADED: Any = object()
_CLOSED = "This Shared has been closed."

live: dict[int, weakref.ref[Segment]] = {}  # all that this process has, by id


class _ThreadState(_thread._local):
    leases: tuple[object, ...] = ()
    loads = 0


_this_thread = _ThreadState()


class Segment:
    """The contents have the layout of a shared buffer. None means that they were lost."""

    def __init__(self, segment_id: int, contents: SharedBuffer | bytes | None, *, is_own: bool):
        self.id = segment_id
        self.is_own = is_own
        self.attachments: list[object] = []  # the segments and classes that its pickle refers to
        self.file: SharedBuffer | None = None  # a worker keeps only a mapping, and no descriptor
        self.size_bytes = 0 if contents is None else len(contents)
        self._memory: mmap.mmap | bytearray | None = None
        self._value = _UNLOADED
        self._loading = RLock()
        self._is_released = False
        if isinstance(contents, bytes):
            self._memory = bytearray(contents)
        elif is_own:
            self.file = contents
        elif contents is not None:
            self._memory = contents.map()
        forget = live.pop  # at exit, the module's globals may be gone already
        live[segment_id] = weakref.ref(self, lambda _: forget(segment_id, None))

    def __bytes__(self) -> bytes:
        return bytes(self._map())

    def __reduce__(self) -> tuple[Any, ...]:
        """It arrives as a `Shared`. The receiver must have been sent the contents already."""
        return borrow, (self.id,)

    def load(self) -> Any:
        if (value := self._value) is _UNLOADED:
            with self._loading:
                if (value := self._value) is _UNLOADED:
                    value = self._value = self._unpickle()
        return value

    def release(self) -> None:
        """In a worker: free the memory, even if something has kept a handle."""
        mapping = weakref.ref(self._memory) if isinstance(self._memory, mmap.mmap) else None
        self._is_released, self._value, self._memory, self.size_bytes = True, _UNLOADED, None, 0
        if mapping is not None and mapping() is not None:
            gc.collect()  # its arrays are in a cycle, which an idle worker would never collect

    def _map(self) -> mmap.mmap | bytearray:
        if self.file is not None:
            return self.file.map()
        if self._memory is None:
            raise OSError("the worker had no free descriptor, or no room to map it")
        return self._memory

    def _unpickle(self) -> Any:
        if self._is_released:
            raise ValueError(_CLOSED)
        _this_thread.loads += 1
        try:
            data, *buffers = shared_buffers.sections_in(memoryview(self._map()))
            return pickle.loads(data, buffers=buffers)
        except Exception as error:
            raise PayloadError(
                f"A Shared value could not be unpickled: {type(error).__name__}: {error}."
            ) from error
        finally:
            _this_thread.loads -= 1


class LatePickler(Protocol):
    """Holds calls whose arguments it has yet to pickle, as an `Executor` does."""

    def keep_for_unpickled_calls(self, kept: object) -> None: ...


late_picklers: weakref.WeakSet[LatePickler] = weakref.WeakSet()


class _Lease:
    """Keeps a closed handle's segment for the calls that were made before it was closed."""

    def __init__(self, segment: Segment) -> None:
        self.segment = segment


class Shared(Generic[T]):
    """A value in shared memory, from `yatta.share`. Pass it to any number of calls."""

    __slots__ = ("__weakref__", "_is_borrowed", "_lease", "_segment")
    _segment: Segment | None
    _is_borrowed: bool
    _lease: weakref.ref[_Lease] | None

    def __init__(self, *_: object) -> None:
        raise TypeError("Make a Shared with yatta.share(value).")

    @property
    def value(self) -> T:
        """Each process loads it once. Its arrays are read-only, and nothing in it may change."""
        if (segment := self._segment) is None:
            raise ValueError(_CLOSED)
        return segment.load()  # type: ignore[no-any-return]

    def close(self) -> None:
        """Free it as soon as the calls that have it have ended. In a handler, do nothing."""
        if (segment := self._segment) is not None and not self._is_borrowed:
            self._lease = weakref.ref(lease := _Lease(segment))
            self._segment = None
            for each in list(late_picklers):
                each.keep_for_unpickled_calls(lease)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise pickle.PicklingError(
            "a Shared can only be passed to a worker, in a call's arguments or in initargs; "
            "anywhere else, use its .value"
        )

    def __repr__(self) -> str:
        segment = self._segment
        return f"<yatta.Shared, {'closed' if segment is None else f'{segment.size_bytes} bytes'}>"


def handle_for(segment: Segment | None, *, is_borrowed: bool) -> Shared[Any]:
    shared: Shared[Any] = object.__new__(Shared)
    shared._segment, shared._is_borrowed, shared._lease = segment, is_borrowed, None
    return shared


@contextmanager
def honouring(leases: tuple[object, ...]) -> Iterator[None]:
    """For pickling a call that was made before these handles were closed."""
    earlier, _this_thread.leases = _this_thread.leases, leases
    try:
        yield
    finally:
        _this_thread.leases = earlier


def is_loading() -> bool:
    """Whether this thread is unpickling a shared value."""
    return _this_thread.loads > 0


def segment_of(shared: Shared[Any]) -> Segment:
    if (segment := shared._segment) is not None:
        return segment
    if shared._lease is not None and (lease := shared._lease()) and lease in _this_thread.leases:
        return lease.segment
    raise ValueError("this Shared has been closed")


def find(segment_id: int) -> Segment | None:
    reference = live.get(segment_id)
    return None if reference is None else reference()


def borrow(segment_id: int) -> Shared[Any]:
    """This never fails, because it may run while a whole batch of requests is being loaded."""
    return handle_for(find(segment_id), is_borrowed=True)


def receive(segment_id: int, contents: SharedBuffer | bytes | None) -> Segment:
    """In a worker. It may have the segment already: from `initargs`, or under `testing.inline`."""
    try:
        return find(segment_id) or Segment(segment_id, contents, is_own=False)
    except OSError:
        return Segment(segment_id, None, is_own=False)


def with_nested(attachments: list[object]) -> list[Segment]:
    """The segments among these, each after those that its own value holds."""
    segments = [each for each in attachments if type(each) is Segment]
    return [found for each in segments for found in (*with_nested(each.attachments), each)]


def total_bytes() -> int:
    return sum(segment.size_bytes for each in list(live.values()) if (segment := each()))
