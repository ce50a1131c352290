"""Stores new jobs, on the store's own connection or in a transaction of the application's.

It is written as a coroutine, because the application's connection may be async. On any other
connection it never suspends, and `run_at_once` runs it with no loop.
"""

from __future__ import annotations

from collections.abc import Coroutine, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from yatta.jobs import _rules as rules
from yatta.jobs._rows import NewJob, Row
from yatta.jobs._stores.migrations import HAS_KEY

T = TypeVar("T")

_AS_GIVEN = (
    "graph_id, handler, priority, max_attempts, backoff_ms, timeout_ms, unique_key, arguments, "
    "defaulted, group_key, context, failed_id, parent_id, step_key, generation"
)
INSERTED_COLUMNS = (
    f"state, claims, attempt, attempts_left, run_at, expires_at, enqueued_at, hold, {_AS_GIVEN}"
)
_RUN_AT = "coalesce(run_at, :now + delay)"
_HOLD_IN_GROUP = f"CASE WHEN group_key IS NOT NULL THEN '{rules.BEHIND_GROUP}' END"
# In terms of the fields of a `NewJob`.
INSERTED_VALUES = (
    f"'waiting', 0, 0, max_attempts, {_RUN_AT}, {_RUN_AT} + expires_in, :now, "
    f"coalesce(:hold, {_HOLD_IN_GROUP}), {_AS_GIVEN}"
)
# To bring a job to the front of its group takes locks, which are left to the hosts.
_HINT = """
INSERT INTO yatta_job_hints (graph_id, handler, priority, group_key)
SELECT DISTINCT graph_id, handler, priority, group_key FROM yatta_jobs WHERE id IN :ids"""


class Inserted(NamedTuple):
    rows: list[Row]
    is_duplicate: bool = False


class Inserter(Protocol):
    async def select(self, columns: tuple[str, ...], rest: str, **parameters: object) -> list[Any]:
        """`SELECT columns rest`."""

    async def change(self, sql: str, **parameters: object) -> int:
        """Returns the number of rows that it changed."""

    async def insert(self, jobs: Sequence[NewJob], now: int, hold: str | None) -> Sequence[int]:
        """Returns their ids, in order; or none, if another transaction has just taken the key."""


async def enqueue(db: Inserter, jobs: Sequence[NewJob], now: int) -> Inserted:
    """A job with a unique key comes alone."""
    inserted = await _insert_or_find(db, jobs, now)
    if ids := [row.id for row in inserted.rows if row.hold == rules.BEHIND_GROUP]:
        await db.change(_HINT, ids=ids)
    return inserted


async def _insert_or_find(db: Inserter, jobs: Sequence[NewJob], now: int) -> Inserted:
    new = jobs[0]
    rivals: list[Row] = []
    while True:  # it repeats if another transaction changes the jobs with this key meanwhile
        if new.unique_key is not None:
            rest = f"FROM yatta_jobs WHERE unique_key = :key AND {HAS_KEY}"
            rivals = list(map(Row._make, await db.select(Row._fields, rest, key=new.unique_key)))
        if (found := rules.duplicate_of(new, rivals)) is None:
            hold = rules.BEHIND_KEY if rivals else None
            if ids := await db.insert(jobs, now, hold):
                made = zip(jobs, ids, strict=True)
                return Inserted([rules.enqueue(job, job_id, now, hold) for job, job_id in made])
        elif kept := await _keep_waiting(db, found, new, now):
            return Inserted([kept], is_duplicate=True)


async def _keep_waiting(db: Inserter, found: Row, new: NewJob, now: int) -> Row | None:
    """Lock a duplicate, so that it cannot begin before the caller's other writes are visible.

    The lock is the weakest, which lets a host mark the job as claimed. Otherwise transactions that
    overlap could keep it locked for ever.
    """
    if rules.has_begun(found):
        return found
    unchanged = "WHERE id = :id AND claims = :claims AND ended_at IS NULL"
    which = {"id": found.id, "claims": found.claims}
    if new.on_duplicate != "replace":
        rest = f"FROM yatta_jobs {unchanged} FOR KEY SHARE"
        return found if await db.select(("id",), rest, **which) else None
    made = rules.enqueue(new, found.id, now)
    changes = {name: getattr(made, name) for name in ("arguments", "run_at", "expires_at")}
    sql = (
        "UPDATE yatta_jobs SET arguments = :arguments, run_at = :run_at, expires_at = :expires_at, "
        f"turn_at = NULL, hold = CASE WHEN hold = '{rules.BEHIND_KEY}' THEN hold "
        f"ELSE {_HOLD_IN_GROUP} END {unchanged}"
    )
    if await db.change(sql, **changes, **which):
        hold = found.hold if found.hold == rules.BEHIND_KEY else None
        return rules.completed(found._replace(**changes, hold=hold, turn_at=None))
    return None


def run_at_once(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    raise AssertionError("only an async connection suspends")
