"""Writes jobs, and releases the held ones that a change concerns.

A held job is in no index that a claim searches. Whatever may free it either does so at once, or
leaves a *hint*, which any host then follows. An enqueue always leaves a hint, and so locks nothing.

A group's jobs wait behind its *front*, and only fronts are claimable. So that none is stranded:

- Each group's line that has jobs behind has a front, or a hint. A front that another transaction
  has locked may be about to leave, and so does not count.
- A front is parked, and released, only under the lock of its handler's limit.
"""

from __future__ import annotations

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from yatta._wire.json_values import arguments_to_json
from yatta.jobs import _rules as rules
from yatta.jobs._rows import (
    CANCELLED,
    CHANGING_FIELDS,
    FAILED,
    GroupLine,
    Head,
    Line,
    NewJob,
    Row,
    head_of,
    parsed,
)
from yatta.jobs._stores.enqueue import Inserted, enqueue, run_at_once
from yatta.jobs._stores.migrations import AT_FRONT, BEHIND_FRONT, CLAIMABLE_FRONT, HAS_KEY
from yatta.jobs._stores.table import IS_FREE, MAX_ROWS, SKIP_LOCKED, HandlerRow, Table, chunks

_OLDEST_HINTS, _NEWEST_HINTS = 1_000, 200  # in one transaction
_GROUP_LINE = ("graph_id", "handler", "priority", "group_key")
IN_LINE = "graph_id = :graph_id AND handler = :handler AND priority = :priority"

_FRONTS = f"FROM yatta_jobs INDEXED BY yatta_jobs_fronts WHERE {AT_FRONT}"
_BEHIND = f"""
FROM EACH :keys CROSS JOIN yatta_jobs WHERE id AMONG (
    SELECT id FROM yatta_jobs INDEXED BY yatta_jobs_behind
    WHERE {BEHIND_FRONT} AND group_key = each.value AND {IN_LINE} ORDER BY run_at, id LIMIT :n
    {{}})"""
# Since it was read, a job may have fallen due sooner, as when a workflow is sent its event.
_ADMIT = f"""
UPDATE yatta_jobs SET hold = NULL, turn_at = least(new.turn_at, greatest(run_at, :now))
FROM new WHERE yatta_jobs.id = new.id
    AND hold || '' IN ('{rules.BEHIND_GROUP}', '{rules.AT_LIMIT}') AND host IS NULL
    AND run_at <= new.turn_at AND {IS_FREE}"""
# With `group_key` in front, these make an `Admission`.
ADMISSION_COLUMNS = ("graph_id", "handler", "priority", "run_at", "id", "attempts_left")

Admission = tuple[str, Head]  # a group, and its job that is to be claimable from the head's time


class Holds(Table):
    def insert(self, jobs: Sequence[NewJob]) -> Inserted:
        inserted, changes = run_at_once(enqueue(self._inserter(), jobs, self.time)), self.changes
        changes.claimable += map(head_of, filter(rules.is_claimable, inserted.rows))
        changes.has_hints |= any(row.hold == rules.BEHIND_GROUP for row in inserted.rows)
        changes.may_unblock = True
        return inserted

    def _apply(self, rows: Iterable[Row], rule: Callable[[Row], Row]) -> list[Row]:
        """Write the rows that the rule changes, and see to all that follows. Returns them."""
        pairs = [(row, rules.completed(new)) for row in rows if (new := rule(row)) is not row]
        if not pairs:
            return []
        saved, changes = [new for _, new in pairs], self.changes
        for some in chunks(pairs):
            self._save(some)
        ended = [row for row in saved if row.ended_at is not None]
        changes.claimable += map(head_of, filter(rules.is_claimable, saved))
        changes.ended += (row.id for row in ended)
        changes.needs_poll |= any(row.state == CANCELLED and row.host for row in ended)
        changes.may_unblock |= any(not row.host for row in saved)
        if keys := [row.unique_key for row in ended if row.unique_key and not row.host]:
            changes.has_key_hints |= self._hint_keys(keys)
        self._follow_failures([new for old, new in pairs if new.state == FAILED != old.state])
        self._advance(
            {
                (r.graph_id, r.handler, r.priority, r.group_key)
                for r in saved
                if r.group_key and not r.host
            }
        )
        return saved

    def _save(self, pairs: Sequence[tuple[Row, Row]]) -> None:
        """Only the columns that have changed, since each costs a look at its indexes."""
        before, after = (list(zip(*rows, strict=True)) for rows in zip(*pairs, strict=True))
        if places := [n for n in range(len(CHANGING_FIELDS)) if before[n] != after[n]]:
            names = [CHANGING_FIELDS[n] for n in places]
            changes = ", ".join([f"{name} = new.{name}" for name in names])
            rows = list(zip(after[0], *(after[n] for n in places), strict=True))
            sql = f"UPDATE yatta_jobs SET {changes} FROM new WHERE yatta_jobs.id = new.id"
            self._execute(sql, (("id", *names), rows))

    def _follow_failures(self, rows: list[Row]) -> None:
        jobs = []
        for row in rows:
            handler = self._handlers().get((row.graph_id, row.handler), HandlerRow())
            match parsed(handler.on_failure):
                case [str(graph_id), str(name)] if row.failed_id is None:
                    jobs.append(
                        NewJob(
                            graph_id,
                            name,
                            arguments=arguments_to_json([str(row.id)], {}),
                            group_key=row.group_key,
                            context=row.context,
                            failed_id=row.id,
                        )
                    )
        if jobs:
            self.insert(jobs)

    # Unique keys.

    def admit_by_key(self) -> bool:
        """Release the jobs behind the keys that hints name, if nothing is in their way any more.

        False if another host is in the middle of doing so.
        """
        rest = "FROM yatta_job_hints WHERE unique_key IS NOT NULL"
        if not (seen := {n for (n,) in self._select(("id",), f"{rest} LIMIT {MAX_ROWS + 1}")}):
            return True
        rest += f" ORDER BY id LIMIT {MAX_ROWS} FOR UPDATE SKIP LOCKED"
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
            self._hint_keys(list(locked))
        self.changes.has_key_hints = len(hints) == MAX_ROWS and not locked
        return len(hints) == MAX_ROWS or seen <= {n for n, _ in hints}

    def _hint_keys(self, keys: list[str]) -> bool:
        """For those of these keys that a job still has. Says if there are any."""
        jobs = f"FROM yatta_jobs WHERE unique_key IN :keys AND {HAS_KEY} GROUP BY unique_key"
        sql = f"INSERT INTO yatta_job_hints (unique_key) SELECT unique_key {jobs}"
        return self._execute(sql, keys=keys) > 0

    def _let_go(self, row: Row) -> bool:
        """False if another transaction is in the way."""
        self._apply([row], lambda row: row._replace(hold=None))
        return True

    # Groups.

    def has_hints(self) -> bool:
        return bool(self._select(("1",), "FROM yatta_job_hints WHERE unique_key IS NULL LIMIT 1"))

    def follow_hints(self) -> None:
        def first(order: str, count: int) -> list[Any]:
            rest = f"WHERE unique_key IS NULL ORDER BY {order} LIMIT {count} {SKIP_LOCKED}"
            return self._select(("id", "workflow_id", *_GROUP_LINE), f"FROM yatta_job_hints {rest}")

        hints = first("id", _OLDEST_HINTS)
        if has_more := len(hints) == _OLDEST_HINTS:  # a new job must not wait for all of them
            hints += first("id DESC", _NEWEST_HINTS)
        self._execute("DELETE FROM yatta_job_hints WHERE id IN :ids", ids=[h[0] for h in hints])
        self._advance({tuple(each[2:]) for each in hints if each[-1]})
        self._follow_workflows([each[1] for each in hints if each[1]])
        self.changes.has_hints = has_more and not self.changes.has_locked_hints

    def parked_after(self, group: str) -> tuple[list[GroupLine], str]:
        """The parked ones among some fronts, and the group after which to go on."""
        rest = f"{_FRONTS} AND group_key > :after ORDER BY group_key LIMIT {MAX_ROWS}"
        found = self._select((*_GROUP_LINE, "hold"), rest, after=group)
        return [tuple(line) for *line, hold in found if hold], found[-1][3] if found else ""

    def hint(self, lines: Collection[GroupLine]) -> None:
        columns = ", ".join(_GROUP_LINE)
        sql = f"INSERT INTO yatta_job_hints ({columns}) SELECT {columns} FROM new"
        self._execute(sql, (_GROUP_LINE, list(lines)))
        self.changes.has_locked_hints = True

    @abstractmethod
    def _follow_workflows(self, ids: Collection[int] = ()) -> None: ...

    def _advance(self, lines: set[GroupLine]) -> None:
        """Release what is parked in these groups, and see that each of these lines has a front."""
        if not lines:
            return
        handlers = self._handlers()
        limits = {line: handlers.get(line[:2], HandlerRow()).limit_name for line in lines}
        if names := set(filter(None, limits.values())):
            free = self._lock_limits(names)
            if locked := {line for line, name in limits.items() if name and name not in free}:
                self.hint(locked)
                lines = lines - locked
        rest = f"{_FRONTS} AND group_key IN :keys AND hold IS NOT NULL"
        columns = "group_key", *ADMISSION_COLUMNS[:3], "turn_at", *ADMISSION_COLUMNS[4:]
        self._admit(admissions(self._select(columns, rest, keys=list({g for *_, g in lines}))))
        groups: defaultdict[Line, set[str]] = defaultdict(set)
        for graph_id, handler, priority, group in lines:
            groups[graph_id, handler, priority, True].add(group)
        for line, keys in groups.items():
            self._top_up(line, keys, 1)

    def _top_up(self, line: Line, groups: Collection[str], wanted: int, lock: str = "") -> None:
        """Bring jobs to the front, until each group has `wanted` there that are due."""
        which = {"graph_id": line[0], "handler": line[1], "priority": line[2], "keys": list(groups)}
        behind: defaultdict[str, list[Head]] = defaultdict(list)
        found = self._select(
            ("group_key", *ADMISSION_COLUMNS), _BEHIND.format(lock), **which, n=wanted
        )
        for group, head in sorted(admissions(found)):
            behind[group].append(head)
        if not behind:
            return
        fronts: defaultdict[str, list[int]] = defaultdict(list)
        rest = f"{_FRONTS} AND group_key IN :keys AND {IN_LINE} FOR UPDATE SKIP LOCKED"
        for group, turn_at in self._select(("group_key", "turn_at"), rest, **which):
            fronts[group].append(turn_at)
        admitted = []
        for group, heads in behind.items():
            turns = rules.turns(fronts[group], [head.run_at for head in heads], wanted, self.time)
            admitted += [
                (group, Head(*h[:4], at, *h[5:])) for h, at in zip(heads, turns, strict=False)
            ]
        if not self._admit(admitted) and not lock:
            self._top_up(line, groups, wanted, SKIP_LOCKED)

    def _admit(self, admitted: Sequence[Admission]) -> bool:
        """False if some are locked. They get hints."""
        new = [(head.id, head.run_at) for _, head in admitted]
        is_whole = not new or self._execute(_ADMIT, (("id", "turn_at"), new), now=self.time) == len(
            new
        )
        if not is_whole:
            rest = f"FROM yatta_jobs WHERE id IN :ids AND {CLAIMABLE_FRONT}"
            ids = {n for (n,) in self._select(("id",), rest, ids=[n for n, _ in new])}
            if left := {(*head[:3], group) for group, head in admitted if head.id not in ids}:
                self.hint(left)
            admitted = [each for each in admitted if each[1].id in ids]
        self.changes.claimable += (head for _, head in admitted)
        return is_whole


def admissions(found: Iterable[Sequence[Any]]) -> list[Admission]:
    return [(group, Head(g, h, p, True, at, n, left, 0)) for group, g, h, p, at, n, left in found]
