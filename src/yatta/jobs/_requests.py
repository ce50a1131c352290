"""What a caller asks of the database thread, and how the answer gets back."""

from __future__ import annotations

import asyncio
import concurrent.futures
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

from yatta.jobs._job import Job
from yatta.jobs._rows import NewJob
from yatta.jobs._stores.base import Store

T = TypeVar("T")

AnyFuture = asyncio.Future[Any] | concurrent.futures.Future[Any]


class StoreRequest(Generic[T]):
    __slots__ = ("future",)
    future: AnyFuture  # set when it is handed to the thread

    def has_departed(self) -> bool:
        """Whether its caller has stopped waiting."""
        future = self.future
        return future.done() or (
            isinstance(future, asyncio.Future) and future.get_loop().is_closed()
        )


class Errand(StoreRequest[T]):
    """Something to do on the thread, outside any transaction."""

    def __init__(self, work: Callable[[Store], T]) -> None:
        self.work = work


class Read(StoreRequest[T]):
    def __init__(self, work: Callable[[Store, int], T]) -> None:
        self.work = work


class Wait(StoreRequest[Any]):
    """It is answered with the job's row, once that has ended."""

    def __init__(self, job_id: int) -> None:
        self.job_id = job_id


class Write(StoreRequest[T]):
    __slots__ = ("give_up_at",)
    give_up_at: float  # if the database is still locked


class Change(Write[T]):
    """Its work may raise, to refuse, but only before it has written anything."""

    def __init__(self, work: Callable[[Store, int], T]) -> None:
        self.work = work


class Insert(Write[list[Job]]):
    """Jobs with no unique key, which can share a statement with those of other callers."""

    __slots__ = ("jobs",)

    def __init__(self, jobs: Sequence[NewJob]) -> None:
        self.jobs = jobs


class Answers:
    """Gathers answers, so that a loop is woken once for all of its callers."""

    def __init__(self) -> None:
        self._by_loop: defaultdict[asyncio.AbstractEventLoop, list[tuple[AnyFuture, object]]]
        self._by_loop = defaultdict(list)

    def add(self, request: StoreRequest[Any], outcome: object) -> None:
        """`outcome` is the result, or an exception to raise."""
        if isinstance(future := request.future, asyncio.Future):
            self._by_loop[future.get_loop()].append((future, outcome))
        else:
            _resolve([(future, outcome)])

    def send(self) -> None:
        while self._by_loop:
            loop, answers = self._by_loop.popitem()
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(_resolve, answers)


def _resolve(answers: list[tuple[AnyFuture, object]]) -> None:
    for future, outcome in answers:
        try:
            if isinstance(outcome, BaseException):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)
        except (asyncio.InvalidStateError, concurrent.futures.InvalidStateError):
            pass  # its caller has gone
