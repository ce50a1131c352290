"""What a store does, and the SQL that the two have in common.

Rows cross in bulk, as one JSON value for each statement. That saves round trips to PostgreSQL. With
SQLite it saves taking the GIL back for each row, which behind a busy loop takes milliseconds.
"""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Protocol, TypeVar

from yatta.db import DatabaseError
from yatta.jobs._rows import CHANGING_FIELDS, FAILED, Head, NewJob, Row, ScheduleRow

T = TypeVar("T")

FORMAT_VERSION = 1
# The most rows that one statement reads or changes. Each may hold megabytes, and neither database
# takes a value of more than a gigabyte.
MAX_ROWS = 200

CLAIMABLE = "state = 'waiting' AND host IS NULL"
HOLDS_UNIQUE_KEY = "unique_key IS NOT NULL AND state IN ('waiting', 'running')"
INSERTED_COLUMNS = (
    "state, claims, attempt, attempts_left, run_at, graph_id, handler, priority, max_attempts, "
    "backoff_ms, timeout_ms, unique_key, enqueued_at, arguments"
)
INDEXES = {
    "yatta_jobs_claimable": f"(graph_id, handler, priority, run_at, id) WHERE {CLAIMABLE}",
    "yatta_jobs_held": "(host) WHERE host IS NOT NULL",
    "yatta_jobs_ended": "(state, ended_at) WHERE ended_at IS NOT NULL",
    "yatta_jobs_by_state": "(state, id)",
}
CREATE_INDEXES = (
    *(f"CREATE INDEX IF NOT EXISTS {name} ON yatta_jobs {on}" for name, on in INDEXES.items()),
    (
        "CREATE UNIQUE INDEX IF NOT EXISTS yatta_jobs_unique ON yatta_jobs (unique_key) "
        f"WHERE {HOLDS_UNIQUE_KEY}"
    ),
)
_WITHOUT_ARGUMENTS = (*Row._fields[:-1], "''")
as_parameter = json.JSONEncoder(
    ensure_ascii=False, check_circular=False, separators=(",", ":")
).encode

Inserted = tuple[list[Row], bool]  # the rows, and whether the only one is a duplicate


class StoreLockedError(DatabaseError):
    """Another transaction is in the way. This one was rolled back, and can be tried again."""


class HostRegistry(Protocol):
    """One host's entry among those that are alive. One thread uses it at a time."""

    def register(self, host: str, lease_ms: float) -> None: ...

    def renew(self, host: str, lease_ms: float) -> bool:
        """False if the others have already taken this host for dead."""

    def unregister(self, host: str) -> None: ...

    def close(self) -> None: ...


class Store(ABC):
    """One connection, used by one thread. Reads and writes happen inside `transaction`."""

    POLL_S: ClassVar[float]  # how often to ask `has_changed`
    WAIT_POLL_S: ClassVar[float]  # the same, while someone waits for a job to end
    SURVIVES_FORK: ClassVar[bool]  # whether a connection may be open when the process forks
    _AMONG_IDS: ClassVar[str]  # tests `id` against the JSON list `:ids`
    _FOR_UPDATE: ClassVar[str]
    _SKIP_LOCKED: ClassVar[str]
    _CLAIMABLE_JOBS: ClassVar[str]  # the table, for a search by the index of claimable jobs
    _DUE_SPANS: ClassVar[tuple[str, ...]]  # together: from (`:run_at`, `:id`) until `:now`
    _NEWEST_IN_STATE: ClassVar[tuple[str, str]]  # a condition and an order
    _UPDATE_JOBS: ClassVar[str]  # from `:rows`, a JSON list of lists of the changing fields

    def __init__(self) -> None:
        self.written: list[Row] = []  # by the current or the last transaction

    @abstractmethod
    def transaction(self, *, writes: bool) -> AbstractContextManager[int]:
        """Connect if need be, and yield the time. Every failure is a `DatabaseError`."""

    @abstractmethod
    def now(self) -> int:
        """The store's time, as well as it is known without asking."""

    @abstractmethod
    def close(self) -> None:
        """Close the connection. The next transaction opens another."""

    @abstractmethod
    def has_changed(self) -> bool:
        """False only if no other connection has written since this was last asked."""

    def listen(self, on_change: Callable[[], None]) -> Callable[[], None]:
        """Have `on_change` called, on any thread, to hasten a poll. Returns the way to stop."""
        return lambda: None

    @abstractmethod
    def new_registry(self) -> HostRegistry: ...

    @abstractmethod
    def live_hosts(self) -> tuple[set[str], set[str]]:
        """The registered hosts that are alive, and those that are not."""

    @abstractmethod
    def forget_hosts(self, hosts: Collection[str]) -> None: ...

    @abstractmethod
    def insert(self, jobs: Sequence[NewJob], now: int) -> Inserted:
        """Insert jobs in order. One with a unique key comes alone."""

    @abstractmethod
    def heads(self) -> list[Head]:
        """It costs one look in an index for each head, however many jobs wait behind it."""

    # Any thread: inserting through a connection of the application's, which is never committed.

    @abstractmethod
    def check_connection_type(self, connection: object) -> None: ...

    @abstractmethod
    def is_ready_for_connections(self) -> bool:
        """If not, a transaction on the store's own connection must come first."""

    @abstractmethod
    def insert_through(self, connection: Any, jobs: Sequence[NewJob]) -> Inserted: ...

    @abstractmethod
    def insert_through_async(
        self, connection: Any, jobs: Sequence[NewJob]
    ) -> Awaitable[Inserted]: ...

    # The dialect. Parameters are written `:name`.

    @abstractmethod
    def _execute(self, sql: str, **parameters: object) -> None: ...

    @abstractmethod
    def _select(self, columns: Sequence[str], rest: str, **parameters: object) -> list[Any]:
        """`SELECT columns rest`, as a list of sequences."""

    # Jobs.

    def get(self, ids: Collection[int]) -> list[Row]:
        return [
            row
            for some in chunks(list(ids))
            for row in self._jobs(self._AMONG_IDS, ids=as_parameter(some))
        ]

    def lock(self, ids: Collection[int]) -> list[Row]:
        """Read rows, without their arguments, in order to change them."""
        rest = f"FROM yatta_jobs WHERE {self._AMONG_IDS} {self._FOR_UPDATE}"
        return [
            Row._make(values)
            for some in chunks(sorted(ids))
            for values in self._select(_WITHOUT_ARGUMENTS, rest, ids=as_parameter(some))
        ]

    def lock_due(self, head: Head, now: int, limit: int) -> list[Row]:
        """The first claimable jobs from `head` on, leaving out those that others are claiming."""
        rows: list[Row] = []
        for span in self._DUE_SPANS:
            if len(rows) < limit:
                rest = (
                    f"FROM {self._CLAIMABLE_JOBS} WHERE {CLAIMABLE} AND graph_id = :graph_id "
                    f"AND handler = :handler AND priority = :priority AND {span} "
                    f"ORDER BY run_at, id LIMIT :limit {self._SKIP_LOCKED}"
                )
                found = self._select(
                    Row._fields, rest, **head._asdict(), now=now, limit=limit - len(rows)
                )
                rows += map(Row._make, found)
        return rows

    def save(self, rows: Sequence[Row]) -> None:
        width = len(CHANGING_FIELDS)
        for some in chunks(rows):
            self._execute(self._UPDATE_JOBS, rows=as_parameter([row[:width] for row in some]))
        self.written += rows

    def holder_of(self, unique_key: str) -> Row | None:
        rows = self._jobs(f"unique_key = :key AND {HOLDS_UNIQUE_KEY}", key=unique_key)
        return rows[0] if rows else None

    def newest(self, state: str | None, before_id: int, limit: int) -> list[Row]:
        where, order = ("id < :id", "id DESC") if state is None else self._NEWEST_IN_STATE
        return self._jobs(
            f"{where} ORDER BY {order} LIMIT :limit", state=state, id=before_id, limit=limit
        )

    def states(self, ids: Collection[int]) -> dict[int, str]:
        rest = f"FROM yatta_jobs WHERE {self._AMONG_IDS}"
        return dict(self._select(("id", "state"), rest, ids=as_parameter(list(ids))))

    def held_by(self, host: str) -> list[tuple[int, int, str]]:
        """The id, the claims and the state of each job that this host holds."""
        rest = "FROM yatta_jobs WHERE host = :host"
        return self._select(("id", "claims", "state"), rest, host=host)

    def holders(self) -> set[str]:
        """The hosts that hold a job."""
        rest = "FROM yatta_jobs WHERE host IS NOT NULL GROUP BY host"
        return {host for (host,) in self._select(("host",), rest)}

    def expired(self, state: str, ended_before: int, limit: int) -> list[int]:
        rest = (
            "FROM yatta_jobs WHERE state = :state AND ended_at < :time AND host IS NULL "
            "ORDER BY ended_at LIMIT :limit"
        )
        rows = self._select(("id",), rest, state=state, time=ended_before, limit=limit)
        return [job_id for (job_id,) in rows]

    def delete(self, ids: Collection[int], ended_before: int) -> None:
        """Delete those of these jobs that nobody has retried since they were found."""
        where = f"{self._AMONG_IDS} AND ended_at < :time AND host IS NULL"
        self._execute(
            f"DELETE FROM yatta_jobs WHERE {where}", ids=as_parameter(list(ids)), time=ended_before
        )

    def count(self, state: str, limit: int) -> int:
        rest = "FROM (SELECT 1 FROM yatta_jobs WHERE state = :state LIMIT :limit) AS counted"
        return int(self._select(("count(*)",), rest, state=state, limit=limit)[0][0])

    def latest_failures(self, limit: int) -> list[Row]:
        rest = (
            "FROM yatta_jobs WHERE state = :state AND ended_at IS NOT NULL "
            "ORDER BY ended_at DESC LIMIT :limit"
        )
        return list(
            map(Row._make, self._select(_WITHOUT_ARGUMENTS, rest, state=FAILED, limit=limit))
        )

    def _jobs(self, where: str, **parameters: object) -> list[Row]:
        rest = f"FROM yatta_jobs WHERE {where}"
        return list(map(Row._make, self._select(Row._fields, rest, **parameters)))

    # Schedules.

    def lock_schedule(self, initial: ScheduleRow) -> ScheduleRow:
        """Read the schedule of this name in order to change it. If there is none, make it."""
        self._execute(
            "INSERT INTO yatta_job_schedules (name, definition, settled_until) "
            "VALUES (:name, :definition, :settled_until) ON CONFLICT DO NOTHING",
            **initial._asdict(),
        )
        rest = f"FROM yatta_job_schedules WHERE name = :name {self._FOR_UPDATE}"
        return ScheduleRow(*self._select(ScheduleRow._fields, rest, name=initial.name)[0])

    def save_schedule(self, row: ScheduleRow) -> None:
        self._execute(
            "UPDATE yatta_job_schedules SET definition = :definition, "
            "settled_until = :settled_until, job_id = :job_id WHERE name = :name",
            **row._asdict(),
        )


def chunks(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + MAX_ROWS] for start in range(0, len(items), MAX_ROWS))


def check_format(version: object, place: str) -> None:
    if version != FORMAT_VERSION:
        raise DatabaseError(
            f"The jobs in {place} are in format {version!r}, and this release of Yatta knows only "
            f"format {FORMAT_VERSION}. Nothing was changed. Upgrade Yatta."
        )
