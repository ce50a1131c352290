"""A connection, and the ways in which every verb reads and writes through it.

SQL is written for both databases. Parameters are written `:name`, and `IN :name` takes a list.
`EACH :keys` is a table `each` of such a list's `value`s, and `AMONG (...)` is `IN` for a subquery
that refers to it. SQLite ignores a clause such as `FOR SHARE`, since a transaction that writes
there has the whole database, and PostgreSQL ignores `INDEXED BY`.

No verb that a host uses waits for a row that is locked: it passes over that job, so that the job
holds up no other.
"""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeVar

from yatta.db import DatabaseError
from yatta.jobs._rows import Head, Name, Row
from yatta.jobs._stores.enqueue import Inserter
from yatta.jobs._stores.leases import Leases
from yatta.jobs._stores.migrations import FormatChange

T = TypeVar("T")

# The most rows that one statement reads whole. Each may hold megabytes, and neither database takes
# a value of more than a gigabyte.
MAX_ROWS = 200
MAX_BYTES = 8 << 20  # of the arguments that one transaction claims, and of the outcomes it writes

SKIP_LOCKED = "FOR NO KEY UPDATE SKIP LOCKED"  # plain FOR UPDATE would also yield to a foreign key
IS_FREE = f"EXISTS (SELECT 1 FROM yatta_jobs AS free WHERE free.id = new.id {SKIP_LOCKED})"
_SMALL_COLUMNS = (*Row._fields[:-2], "NULL", "''")

as_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


class StoreLockedError(DatabaseError):
    """Another transaction is in the way. This one was rolled back, and can be tried again."""


class HandlerRow(NamedTuple):
    """As much of a handler's policy as a process that lacks the handler must know."""

    limit_name: str | None = None
    on_failure: str | None = None


@dataclass(slots=True)
class Changes:
    """What a transaction has written, for those in this process. No poll tells them of it."""

    claimable: list[Head] = field(default_factory=list)
    ended: list[int] = field(default_factory=list)
    needs_poll: bool = False  # it has cancelled a job that is running, or changed a pause
    may_unblock: bool = False  # a line that is at its limit
    has_parked: bool = False  # a job, at its group's limit
    has_key_hints: bool = False  # for `admit_by_key`
    has_hints: bool = False  # for `follow_hints`
    has_locked_hints: bool = False  # the same, but another transaction was in the way
    workflows: set[int] = field(default_factory=set)  # to wake, or to clear up after
    paused: list[str] = field(default_factory=list)
    claimed_bytes: int = 0
    handlers: dict[Name, HandlerRow] | None = None  # once it has read them


class Table(ABC):
    """Used by one thread. Each verb is called inside `transaction`."""

    SURVIVES_FORK: ClassVar[bool]  # whether a connection may be open when the process forks

    def __init__(self, place: str) -> None:
        self.migration = FormatChange(place)
        self.changes = Changes()  # of the current or the last transaction
        self.time = 0  # when that began
        self._own_handlers: dict[Name, HandlerRow] = {}  # as this process's host has them

    # The connection.

    @abstractmethod
    def transaction(self, *, writes: bool) -> AbstractContextManager[None]:
        """Connect and migrate if need be. Every failure is a `DatabaseError`.

        One that only reads sees a single moment, so a job that changes state is not missed.
        """

    @abstractmethod
    def now(self) -> int:
        """Outside a transaction: the store's time, as well as it is known without asking."""

    @abstractmethod
    def close(self) -> None:
        """Close the connection. The next transaction opens another."""

    @abstractmethod
    def poll_interval_s(self, *, is_hosting: bool, is_waiting: bool) -> float:
        """How often to ask `has_changed`. It is infinite if there is no need to."""

    @abstractmethod
    def has_changed(self) -> bool:
        """Outside a transaction. False only if nobody else has written since it was last asked."""

    def listen(self, on_change: Callable[[], None]) -> Callable[[], None]:
        """Have `on_change` called, on any thread, to hasten a poll. Returns the way to stop."""
        return lambda: None

    @abstractmethod
    def open_leases(self) -> Leases: ...

    # What the verbs share.

    def _rows(
        self, where: str, columns: tuple[str, ...] = _SMALL_COLUMNS, **parameters: object
    ) -> list[Row]:
        found = self._select(columns, f"FROM yatta_jobs WHERE {where}", **parameters)
        return list(map(Row._make, found))

    def _lock(self, ids: Iterable[int]) -> list[Row]:
        rest = f"id IN :ids {SKIP_LOCKED}"
        return [row for some in chunks(list(ids)) for row in self._rows(rest, ids=some)]

    def _handlers(self) -> dict[Name, HandlerRow]:
        """A host with other code may have stored its own since. This one goes by what it runs."""
        if self.changes.handlers is None:
            self.changes.handlers = self._stored_handlers() | self._own_handlers
        return self.changes.handlers

    def _stored_handlers(self) -> dict[Name, HandlerRow]:
        columns = "graph_id", "handler", *HandlerRow._fields
        found = self._select(columns, "FROM yatta_job_handlers")
        return {(graph_id, name): HandlerRow(*rest) for graph_id, name, *rest in found}

    def _lock_limits(self, names: Iterable[str]) -> dict[str, str | None]:
        """The `starts` of each that nobody else has locked."""
        rest = f"FROM yatta_job_limits WHERE name IN :keys {SKIP_LOCKED}"
        return dict(self._select(("name", "starts"), rest, keys=list(names)))

    # What each database does in its own way.

    @abstractmethod
    def _select(self, columns: tuple[str, ...], rest: str, /, **parameters: object) -> list[Any]:
        """`SELECT columns rest`, as a list of sequences."""

    @abstractmethod
    def _execute(
        self, sql: str, new: tuple[tuple[str, ...], Sequence[Any]] | None = None, /, **named: object
    ) -> int:
        """Returns how many rows it changed. `new` is a table of that name: columns, then rows."""

    @abstractmethod
    def _update(
        self, changes: str, ids: list[int], columns: tuple[str, ...], /, **parameters: object
    ) -> list[Any]:
        """Change these jobs, and return those columns of them."""

    @abstractmethod
    def _inserter(self) -> Inserter: ...


def chunks(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + MAX_ROWS] for start in range(0, len(items), MAX_ROWS))
