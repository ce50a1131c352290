"""The verbs of a store, in the SQL that both databases understand.

Parameters are written `:name`, and `IN :name` takes a list. SQLite ignores a clause such as `FOR
SHARE`, since a transaction that writes there has the whole database. No verb that a host uses waits
for a row that is locked: it passes over that job, so that the job holds up no other.
"""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from yatta.db import DatabaseError
from yatta.jobs import _rules as rules
from yatta.jobs._rows import (
    CANCELLED,
    CHANGING_FIELDS,
    AttemptReport,
    ClaimedJob,
    Head,
    NewJob,
    Row,
    ScheduleRow,
    Verdict,
)
from yatta.jobs._schedules import Schedule
from yatta.jobs._stores.enqueue import Inserted, Inserter, enqueue, run_at_once
from yatta.jobs._stores.leases import Handlers, Leases
from yatta.jobs._stores.migrations import HAS_KEY, FormatChange

T = TypeVar("T")

# The most rows that one statement reads whole. Each may hold megabytes, and neither database takes
# a value of more than a gigabyte.
MAX_ROWS = 200
MAX_BYTES = 8 << 20  # of the arguments that one transaction claims, and of the outcomes it writes

SKIP_LOCKED = "FOR NO KEY UPDATE SKIP LOCKED"  # plain FOR UPDATE would also yield to a foreign key
SIZE = "octet_length(arguments) + coalesce(octet_length(earlier_attempts), 0)"
DUE_COLUMNS = ("run_at", "id", "attempts_left", SIZE, "began_at")
_SMALL_COLUMNS = (*Row._fields[:-2], "NULL", "''")

as_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


def _plus(column: str, step: int) -> str:
    """A corrupt number must not overflow its column, which would fail every job in the commit."""
    return f"{column} = CASE WHEN {column} BETWEEN 0 AND {2**62} THEN {column} ELSE 0 END + {step}"


_CLAIM = f"""
state = 'running', host = :host, began_at = :now, stopped_at = NULL, worker_id = NULL,
error = NULL, progress = NULL, {_plus("claims", 1)}, {_plus("attempt", 1)},
{_plus("attempts_left", -1)}"""
_ARCHIVE = """
UPDATE yatta_jobs SET earlier_attempts = new.earlier_attempts
FROM new WHERE yatta_jobs.id = new.id"""

# What `rules.settle` makes of a plain success, without reading the row first. The test of the state
# is written so that it cannot use an index, or PostgreSQL might walk through every running job.
_SUCCEEDED = ("id", "claims", "began_at", "stopped_at", "worker_id", "progress", "result")
_SUCCEED = f"""
UPDATE yatta_jobs SET state = 'done', host = NULL, ended_at = :now,
    {", ".join(f"{name} = new.{name}" for name in _SUCCEEDED[2:])}
FROM new WHERE yatta_jobs.id = new.id AND yatta_jobs.claims = new.claims
    AND state || '' = 'running' AND unique_key IS NULL
    AND EXISTS (SELECT 1 FROM yatta_jobs AS free WHERE free.id = new.id {SKIP_LOCKED})"""

_SAVE = f"""
UPDATE yatta_jobs SET {", ".join(f"{name} = new.{name}" for name in CHANGING_FIELDS[1:])}
FROM new WHERE yatta_jobs.id = new.id"""


class StoreLockedError(DatabaseError):
    """Another transaction is in the way. This one was rolled back, and can be tried again."""


@dataclass(slots=True)
class Changes:
    """What a transaction has written, for those in this process. No poll tells them of it."""

    claimable: list[Row] = field(default_factory=list)
    ended: list[int] = field(default_factory=list)
    has_cancelled: bool = False  # a job that is running
    has_hints: bool = False  # for `admit`
    claimed_bytes: int = 0


class Store(ABC):
    """One connection, used by one thread. Each verb is called inside `transaction`."""

    SURVIVES_FORK: ClassVar[bool]  # whether a connection may be open when the process forks

    def __init__(self, place: str) -> None:
        self.migration = FormatChange(place)
        self.changes = Changes()  # of the current or the last transaction
        self.time = 0  # when that began

    # The connection.

    @abstractmethod
    def transaction(self, *, writes: bool) -> AbstractContextManager[None]:
        """Connect and migrate if need be. Every failure is a `DatabaseError`."""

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

    # For clients.

    def insert(self, jobs: Sequence[NewJob]) -> Inserted:
        inserted = run_at_once(enqueue(self._inserter(), jobs, self.time))
        if rules.is_claimable(inserted.rows[0]):  # those that come together are alike in that
            self.changes.claimable += inserted.rows
        return inserted

    @abstractmethod
    def check_connection(self, connection: object) -> bool:
        """Any thread. Raises for a wrong type. False if this store must first connect by itself."""

    @abstractmethod
    async def insert_in_callers_transaction(
        self, connection: Any, jobs: Sequence[NewJob], *, may_suspend: bool
    ) -> Inserted:
        """Any thread, and outside `transaction`. The caller's connection is never committed."""

    @abstractmethod
    def reserve_id(self) -> int:
        """An id that only a job with this `reserved_id` will get."""

    def get(self, ids: Iterable[int], *, only_ended: bool = False) -> dict[int, Row | None]:
        """By id. With `only_ended`, a job that has not ended is None, and its row is not read."""
        found: dict[int, Row | None] = {}
        if only_ended:
            rest = "FROM yatta_jobs WHERE id IN :ids"
            ends = self._select(("id", "ended_at"), rest, ids=list(ids))
            found = {job_id: None for job_id, ended_at in ends if ended_at is None}
            ids = (job_id for job_id, ended_at in ends if ended_at is not None)
        for some in _chunks(list(ids)):
            for row in self._rows("id IN :ids", Row._fields, ids=some):
                found[row.id] = None if only_ended and row.ended_at is None else row
        return found

    def newest(self, state: str | None, before_id: int, limit: int) -> list[Row]:
        rows: list[Row] = []
        while wanted := min(limit - len(rows), MAX_ROWS):
            rest = "id < :id ORDER BY id DESC" if state is None else self._newest_in_state()
            last_id = rows[-1].id if rows else before_id
            page = self._rows(f"{rest} LIMIT :n", Row._fields, state=state, id=last_id, n=wanted)
            rows += page
            if len(page) < wanted:
                break
        return rows

    def count(self, state: str, limit: int) -> int:
        rest = "FROM (SELECT 1 FROM yatta_jobs WHERE state = :state LIMIT :limit) AS counted"
        return int(self._select(("count(*)",), rest, state=state, limit=limit)[0][0])

    def latest_failures(self, limit: int) -> list[Row]:
        rest = "state = 'failed' AND ended_at IS NOT NULL ORDER BY ended_at DESC LIMIT :limit"
        return self._rows(rest, limit=limit)

    def cancel(self, job_id: int) -> None:
        rows = self._rows("id = :id FOR NO KEY UPDATE", id=job_id)
        self._apply(rows, lambda row: rules.cancel(row, self.time))

    def retry(self, job_id: int) -> None:
        for row in self._rows("id = :id FOR NO KEY UPDATE", id=job_id):
            # The lock on a rival keeps it from ending without seeing that this job is behind it.
            rest = f"unique_key = :key AND {HAS_KEY} AND id <> :id FOR SHARE"
            rivals = self._rows(rest, key=row.unique_key, id=job_id) if row.unique_key else []
            if (retried := rules.retry(row, rivals, self.time)) is not row:
                self._save([retried])

    # For a host's producer.

    @abstractmethod
    def heads(self) -> list[Head]:
        """It costs one search of an index for each head, however many jobs wait behind it."""

    def claim(
        self, head: Head, host: str, free: int, limit: int
    ) -> tuple[list[ClaimedJob], Head | None]:
        """Claim up to `limit` due jobs from `head` on. Also returns the first that was left.

        Only the first `free` of them may be on their last attempt.
        """
        room = MAX_BYTES - self.changes.claimed_bytes
        if room <= 0:
            return [], head
        limit = min(limit, room // max(head.size, 1) + 1)
        due = self._lock_due(head, limit + 1)
        count = 0
        for _, _, attempts_left, size, _ in due[:limit]:
            if room <= 0 or (count >= free and attempts_left <= 1):
                break
            count, room = count + 1, room - size
        self.changes.claimed_bytes = MAX_BYTES - room
        if repeats := [job_id for _, job_id, _, _, began_at in due[:count] if began_at is not None]:
            rows = self._rows("id IN :ids", (*Row._fields[:-1], "''"), ids=repeats)
            archived = [(row.id, rules.archived_attempts(row)) for row in rows]
            self._execute(_ARCHIVE, (("id", "earlier_attempts"), archived))
        place = {job_id: index for index, (_, job_id, *_) in enumerate(due[:count])}
        found = (
            self._update(_CLAIM, list(place), ClaimedJob._fields, host=host, now=self.time)
            if place
            else []
        )
        claimed = sorted(map(ClaimedJob._make, found), key=lambda job: place[job.id])
        return claimed, Head(*head[:3], *due[count][:4]) if count < len(due) else None

    def settle(self, reports: Sequence[AttemptReport], jitter: Callable[[], float]) -> set[int]:
        """Apply what a host says of its attempts. Returns the jobs whose rows were locked."""
        others = [each for each in reports if each.verdict is not Verdict.SUCCEEDED]
        if successes := [each for each in reports if each.verdict is Verdict.SUCCEEDED]:
            new = [each[:2] + each[3:8] for each in successes]
            self.changes.ended += (each.id for each in successes)
            if self._execute(_SUCCEED, (_SUCCEEDED, new), now=self.time) < len(new):
                others += successes
        rows = self._lock({each.id for each in others})
        latest = {each[:2]: each for each in others}

        def settled(row: Row) -> Row:
            report = latest.get((row.id, row.claims))
            return rules.settle(row, report, self.time, jitter()) if report else row

        self._apply(rows, settled)
        if missing := {each.id for each in others} - {row.id for row in rows}:
            rest = "FROM yatta_jobs WHERE id IN :ids AND state <> 'done'"
            return {job_id for (job_id,) in self._select(("id",), rest, ids=list(missing))}
        return set()

    def held_by(self, host: str) -> dict[tuple[int, int], str]:
        """The state of each job that this host holds, by its id and its `claims`."""
        rest = "FROM yatta_jobs WHERE host = :host"
        found = self._select(("id", "claims", "state"), rest, host=host)
        return {(job_id, claims): state for job_id, claims, state in found}

    # For upkeep.

    @abstractmethod
    def hosts(self) -> tuple[dict[str, Handlers | None], set[str]]:
        """The registered hosts that are alive, and those that are not."""

    def survey(self) -> tuple[set[str], bool]:
        """The hosts that hold a job, and whether there is anything for `admit` to do."""
        rest = (
            "FROM yatta_jobs WHERE host IS NOT NULL GROUP BY host UNION ALL "
            "SELECT NULL WHERE EXISTS (SELECT 1 FROM yatta_job_hints)"
        )
        found = {host for (host,) in self._select(("host",), rest)}
        return found - {None}, None in found

    def take_over(self, dead: Collection[str], jitter: Callable[[], float]) -> list[Row]:
        """End the attempts of these hosts. Returns their jobs, as they are now."""
        self._forget_hosts(dead)
        rows = self._lock([job_id for host in dead for job_id, _ in self.held_by(host)])
        lost = (row for row in rows if row.host in dead)
        return self._apply(lost, lambda row: rules.lose(row, self.time, jitter()))

    def admit(self) -> None:
        """Release the held jobs that hints point to, if nothing is in their way any more."""
        rest = f"FROM yatta_job_hints ORDER BY id LIMIT {MAX_ROWS} FOR UPDATE SKIP LOCKED"
        hints = self._select(("id", "unique_key"), rest)
        rest = f"FROM yatta_jobs WHERE unique_key IN :keys AND {HAS_KEY}"
        keys = dict(self._select(("id", "unique_key"), rest, keys=[key for _, key in hints]))
        # With the job in front locked too, it cannot end without seeing the one behind it.
        by_key: defaultdict[str, list[Row]] = defaultdict(list)
        for row in self._lock(keys):
            if (key := keys.pop(row.id)) and (row.ended_at is None or row.host):
                by_key[key].append(row)
        locked = set(keys.values())
        for key, (row, *others) in by_key.items():
            may_go = row.hold == rules.BEHIND_KEY and not others and key not in locked
            if may_go and not self._let_go(row):
                locked.add(key)
        self._execute("DELETE FROM yatta_job_hints WHERE id IN :ids", ids=[n for n, _ in hints])
        if locked:  # their hints go to the back, so that they hold up no others
            self._hint(list(locked))
        self.changes.has_hints = len(hints) == MAX_ROWS and not locked

    def expired(self, keep_ms: float, limit: int) -> list[int]:
        """Up to `limit` jobs in each state that are old enough to be deleted."""
        rest = (
            "FROM yatta_jobs WHERE state = :state AND ended_at < :time AND host IS NULL "
            "ORDER BY ended_at LIMIT :limit"
        )
        return [
            job_id
            for state, time in rules.expiry_times(keep_ms, self.time).items()
            for (job_id,) in self._select(("id",), rest, state=state, time=time, limit=limit)
        ]

    def delete_expired(self, ids: Sequence[int], keep_ms: float) -> None:
        """Delete those of these jobs that nobody has retried since they were found."""
        rest = "FROM yatta_jobs WHERE id IN :ids FOR UPDATE SKIP LOCKED"
        found = self._select(("id", "state", "ended_at", "host"), rest, ids=ids)
        before = rules.expiry_times(keep_ms, self.time)
        ids = [
            n for n, state, at, host in found if not host and state in before and at < before[state]
        ]
        self._execute("DELETE FROM yatta_jobs WHERE id IN :ids", ids=ids)

    def schedules(self) -> list[ScheduleRow]:
        found = self._select(ScheduleRow._fields, "FROM yatta_job_schedules")
        return list(map(ScheduleRow._make, found))

    def fire(self, schedule: Schedule, *, declares: bool) -> int | None:
        """Make a job if a tick is due. Returns the next tick, or None if the row was locked."""
        self._execute(
            "INSERT INTO yatta_job_schedules (name, definition, settled_until) "
            "SELECT :name, :definition, :now WHERE NOT EXISTS "
            "(SELECT 1 FROM yatta_job_schedules WHERE name = :name) ON CONFLICT DO NOTHING",
            name=schedule.name,
            definition=schedule.definition,
            now=self.time,
        )
        if (stored := self._lock_schedule(schedule.name)) is None:
            return None
        row = schedule.declare(stored, self.time) if declares else stored
        last_job = self._rows("id = :id", id=row.job_id) if row.job_id else []
        row, job = schedule.fire(row, last_job[0] if last_job else None, self.time)
        if job is not None:
            row = row._replace(job_id=self.insert([job]).rows[0].id)
        if row != stored:
            self._save_schedule(row)
        return schedule.tick_after(row.settled_until)

    def pass_over(self, name: str) -> None:
        """Note that a tick has passed here, where the schedule is not declared."""
        if row := self._lock_schedule(name):
            self._save_schedule(row._replace(undeclared_until=self.time))

    # What the verbs share.

    def _rows(
        self, where: str, columns: tuple[str, ...] = _SMALL_COLUMNS, **parameters: object
    ) -> list[Row]:
        found = self._select(columns, f"FROM yatta_jobs WHERE {where}", **parameters)
        return list(map(Row._make, found))

    def _lock(self, ids: Iterable[int]) -> list[Row]:
        rest = f"id IN :ids {SKIP_LOCKED}"
        return [row for some in _chunks(list(ids)) for row in self._rows(rest, ids=some)]

    def _apply(self, rows: Iterable[Row], rule: Callable[[Row], Row]) -> list[Row]:
        self._save(changed := [new for row in rows if (new := rule(row)) is not row])
        return changed

    def _save(self, rows: Sequence[Row]) -> None:
        """Write rows that a rule has changed. Every job that leaves a key free ends here."""
        width = len(CHANGING_FIELDS)
        for some in _chunks(rows):
            self._execute(_SAVE, (CHANGING_FIELDS, [row[:width] for row in some]))
        changes, ended = self.changes, [row for row in rows if row.ended_at is not None]
        changes.claimable += filter(rules.is_claimable, rows)
        changes.ended += (row.id for row in ended)
        changes.has_cancelled |= any(row.state == CANCELLED and row.host for row in ended)
        if keys := [row.unique_key for row in ended if row.unique_key and not row.host]:
            changes.has_hints |= self._hint(keys)

    def _hint(self, keys: list[str]) -> bool:
        """Have `admit` look at those of these keys that a job still has. Says if there are any."""
        jobs = f"FROM yatta_jobs WHERE unique_key IN :keys AND {HAS_KEY} GROUP BY unique_key"
        sql = f"INSERT INTO yatta_job_hints (unique_key) SELECT unique_key {jobs}"
        return self._execute(sql, keys=keys) > 0

    def _let_go(self, row: Row) -> bool:
        """Make a held job claimable. False if another transaction is in the way."""
        self._save([row._replace(hold=None)])
        return True

    def _lock_schedule(self, name: str) -> ScheduleRow | None:
        rest = f"FROM yatta_job_schedules WHERE name = :name {SKIP_LOCKED}"
        return next(
            map(ScheduleRow._make, self._select(ScheduleRow._fields, rest, name=name)), None
        )

    def _save_schedule(self, row: ScheduleRow) -> None:
        changes = ", ".join(f"{name} = :{name}" for name in row._fields[1:])
        sql = f"UPDATE yatta_job_schedules SET {changes} WHERE name = :name"
        self._execute(sql, **row._asdict())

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
    def _lock_due(self, head: Head, limit: int) -> list[Any]:
        """The `DUE_COLUMNS` of the first due jobs from `head` on that nobody else has locked."""

    @abstractmethod
    def _newest_in_state(self) -> str: ...

    @abstractmethod
    def _inserter(self) -> Inserter: ...

    @abstractmethod
    def _forget_hosts(self, hosts: Collection[str]) -> None: ...


def _chunks(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + MAX_ROWS] for start in range(0, len(items), MAX_ROWS))
