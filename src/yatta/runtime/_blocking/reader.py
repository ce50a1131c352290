"""What the blocking `stream` and `map` have in common."""

from __future__ import annotations

from collections import deque
from typing import Generic, Protocol, Self, TypeVar

from yatta._threads import Condition

T = TypeVar("T", covariant=True)
E = TypeVar("E")


class Source(Protocol[T]):
    def open(self) -> None:
        """Begin the work."""

    def next(self) -> T: ...

    def stop(self) -> None:
        """Stop the work. This may be called on any thread, and does not wait."""

    def wait_until_stopped(self) -> None: ...


class BlockingReading(Generic[T]):
    """What `stream` and `map` return: an iterator that lives inside `with`.

    The runtime never refers to this, so a program that drops it frees it, and that stops the work.
    """

    def __init__(self, source: Source[T]) -> None:
        self._source = source
        self._is_entered = self._is_open = False

    def __enter__(self) -> Self:
        if self._is_entered:
            raise RuntimeError("This has been entered before. Call stream() or map() again.")
        self._is_entered = True
        try:
            self._source.open()
        except BaseException:
            self._source.stop()
            raise
        self._is_open = True
        return self

    def __exit__(self, *_: object) -> None:
        self._is_open = False
        self._source.stop()
        self._source.wait_until_stopped()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if self._is_open:
            return self._source.next()
        if self._is_entered:
            raise StopIteration
        raise RuntimeError(
            "Enter it first, so that leaving can stop the work: `with ... as items:`."
        )

    def __del__(self) -> None:
        if self._is_open:
            self._source.stop()


class Mailbox(Generic[E]):
    """Carries things from the loop to the thread that reads."""

    def __init__(self) -> None:
        self.items: deque[E] = deque()
        self._changed = Condition()
        self._is_closed = False

    def put(self, item: E) -> None:
        with self._changed:
            if not self._is_closed:
                self.items.append(item)
                self._changed.notify_all()

    def get(self) -> E:
        """Raises `StopIteration` once it has been closed."""
        with self._changed:
            while not (self.items or self._is_closed):
                self._changed.wait()
            if self._is_closed:
                raise StopIteration
            return self.items.popleft()

    def close(self) -> None:
        """Drop what is unread, and wake a reader on another thread."""
        with self._changed:
            self._is_closed = True
            self.items.clear()
            self._changed.notify_all()
