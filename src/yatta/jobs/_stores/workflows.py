"""Parks workflows, wakes them, and cancels the steps of those that have ended.

A step is an ordinary job with a `parent_id`. However one ends, `_apply` leads here. Its parent is
then locked, and a new statement looks for the steps that it still awaits. Nothing is counted down.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any

from yatta.jobs import _rules as rules
from yatta.jobs._history import MAX_WAITS, Parking, RunHistory, WaitsFor, in_next_generation
from yatta.jobs._rows import (
    CANCELLED,
    FAILED,
    ITS_STEPS,
    WAITING,
    NewJob,
    Row,
    error_json,
    parsed,
    statements,
)
from yatta.jobs._stores.holds import Holds
from yatta.jobs._stores.migrations import UNENDED_STEP
from yatta.jobs._stores.table import chunks

_MAX_RESULT_BYTES = 32 << 20  # of all a workflow's steps, since each run is sent them
_MAX_EVENT_BYTES = 16 << 20
_SMALL_BYTES = 256  # results are read in one statement only if it could hold that many of them

HISTORY_COLUMNS = "id", "waits_for", "priority", "group_key", "context"
_STEPS = "FROM yatta_jobs INDEXED BY yatta_jobs_steps WHERE parent_id IS NOT NULL AND parent_id"
_UNENDED = f"FROM yatta_jobs INDEXED BY yatta_jobs_unended WHERE {UNENDED_STEP} AND parent_id"
_RESULT_BYTES = "coalesce(octet_length(result), 0) + coalesce(octet_length(result_types), 0)"
_IS_SMALL = f"{_RESULT_BYTES} <= {_SMALL_BYTES}"
_STEP_COLUMNS = (
    "step_key",
    "id",
    f"CASE WHEN {UNENDED_STEP} THEN NULL WHEN {_IS_SMALL} THEN state ELSE 'large' END",
    *(
        f"CASE WHEN {_IS_SMALL} THEN CAST({name} AS text) END"
        for name in ("result", "result_types")
    ),
)
_ADD_EVENT = """
INSERT INTO yatta_job_events (job_id, name, number, value)
VALUES (:id, :name, :number, :value) ON CONFLICT DO NOTHING"""


class Workflows(Holds):
    def send(self, job_id: int, name: str, value: str) -> None:
        """Keep an event for a workflow. A `ValueError` says why it cannot be."""
        for row in self._rows("id = :id FOR NO KEY UPDATE", id=job_id):
            if row.ended_at is not None:
                raise ValueError(f"Job {job_id} is {row.state}, so it can receive no event.")
            waits = self._time_out(job_id, row.waits_for)
            columns = "count(CASE WHEN name = :name THEN 1 END)", "sum(octet_length(value))"
            rest = "FROM yatta_job_events WHERE job_id = :id"
            [(count, size)] = self._select(columns, rest, id=job_id, name=name)
            if count >= MAX_WAITS or (size or 0) + len(value) > _MAX_EVENT_BYTES:
                raise ValueError(
                    f"A workflow may be sent {MAX_WAITS} events of one name, and "
                    f"{_MAX_EVENT_BYTES >> 20} MiB of them in all. Job {job_id} has had them."
                )
            self._execute(_ADD_EVENT, id=job_id, name=name, number=count + 1, value=value)
            if waits.event == [name, count + 1]:
                self._apply([row], partial(rules.wake, now=self.time))

    def _with_progress(self, rows: list[Row]) -> list[Row]:
        """A workflow's is how many of its steps have ended, and how many it has started."""
        if not (ids := [row.id for row in rows if row.waits_for is not None]):
            return rows
        columns = "parent_id", "count(*)"
        started = dict(self._select(columns, f"{_STEPS} IN :ids GROUP BY parent_id", ids=ids))
        rest = f"{_UNENDED} IN :ids GROUP BY parent_id"
        unended = dict(self._select(columns, rest, ids=ids))
        progress = {n: json.dumps([all_ - unended.get(n, 0), all_]) for n, all_ in started.items()}
        return [r._replace(progress=progress[r.id]) if r.id in progress else r for r in rows]

    def _descendants(self, job_id: int) -> list[int]:
        found, level = list[int](), [job_id]
        while level:
            steps = self._select(("id", "waits_for IS NOT NULL"), f"{_STEPS} IN :ids", ids=level)
            found += (step_id for step_id, _ in steps)
            level = [step_id for step_id, is_workflow in steps if is_workflow]
        return found

    # A run, from its claim to its parking.

    def _history(self, job_id: int, waits_for: str | None, *inherited: Any) -> RunHistory:
        """From the `HISTORY_COLUMNS` of a workflow that this transaction has locked."""
        history = RunHistory([], [], [], waits_for, inherited)
        if waits_for is None:
            return history
        if self._time_out(job_id, waits_for).has_events:
            rest = "FROM yatta_job_events WHERE job_id = :id"
            history.events.extend(self._select(("name", "number", "value"), rest, id=job_id))
        steps = self._select(_STEP_COLUMNS, f"{_STEPS} = :id", id=job_id)
        if large := [each[1] for each in steps if each[2] == "large"]:
            rest = "FROM yatta_jobs WHERE id IN :ids"
            [(size,)] = self._select((f"sum({_RESULT_BYTES})",), rest, ids=large)
            if size > _MAX_RESULT_BYTES:
                return history._replace(
                    problem=f"The results of a workflow's steps may take {_MAX_RESULT_BYTES >> 20} "
                    "MiB in all. Have them store large values elsewhere, and return their names."
                )
            self.changes.claimed_bytes += size
            columns = "id", "state", "result", "result_types"
            found = {each[0]: each for each in self._select(columns, rest, ids=large)}
            steps = [(key, *found.get(step[0], step)) for key, *step in steps]
        failed = [each[1] for each in steps if each[2] in (FAILED, CANCELLED)]
        for some in chunks(sorted(failed)):
            if not history.failures:  # the first few in full
                rows = self._rows("id IN :ids", Row._fields, ids=some)
            else:
                rows = list(map(_without_traceback, self._rows("id IN :ids", ids=some)))
            history.failures.extend(map(tuple, rows))
        return history._replace(steps=steps)

    def _time_out(self, job_id: int, waits_for: str | None) -> WaitsFor:
        """A timeout takes the number of the event that did not come, so a late one is the next."""
        waits = WaitsFor.of(waits_for)
        if waits.event and waits.until is not None and waits.until <= self.time:
            name, number = waits.event
            self._execute(_ADD_EVENT, id=job_id, name=name, number=number, value=None)
        return waits

    def _park(self, rows: Iterable[Row], parkings: Mapping[int, Parking]) -> dict[int, WaitsFor]:
        """Start what each asks for, and say what it waits for, unless it has a locked step."""
        ready = [row for row in rows if self._change_steps(row, parkings[row.id])]
        jobs = [
            NewJob._make(each)._replace(parent_id=row.id, generation=generation)
            for row in ready
            for generation in [WaitsFor.of(row.waits_for).generation]
            for each in parkings[row.id].new
        ]
        new_ids = (row.id for some in statements(jobs) for row in self.insert(some).rows)
        found = {}
        for row in ready:
            parking, last = parkings[row.id], WaitsFor.of(row.waits_for)
            ids = [next(new_ids) for _ in parking.new]
            event, until = parking.event and list(parking.event[:2]), None
            if parking.event and (timeout := parking.event[2]) is not None:
                until = (last.until if last.event == event else None) or self.time + timeout
            found[row.id] = last._replace(
                steps=parking.steps and [ids[~n] if n < 0 else n for n in parking.steps],
                event=event,
                until=until,
                has_events=last.has_events or bool(event),
                position=parking.position,
            )
            if not (parking.steps and parking.steps[1] < 0):
                self.changes.workflows.add(row.id)  # what it waits for may have come meanwhile
        return found

    def _change_steps(self, row: Row, parking: Parking) -> bool:
        final = set(parking.final)
        if not (ids := final.union(parking.revived)):
            return True
        if len(steps := self._lock(ids)) < len(ids) and self._exist(ids - {s.id for s in steps}):
            return False
        waits = WaitsFor.of(row.waits_for)

        def changed(step: Row) -> Row:
            if step.id in final:
                return step._replace(generation=None)
            step = in_next_generation(rules.retry(step, [], self.time), waits.accepted_id)
            return step._replace(generation=waits.generation)

        self._apply(steps, changed)
        return True

    # What follows from any change.

    def _apply(self, rows: Iterable[Row], rule: Callable[[Row], Row]) -> list[Row]:
        return self._note_ends(
            super()._apply(rows, lambda r: rules.stopping_with_steps(r, rule(r)))
        )

    def _note_ends(self, saved: list[Row]) -> list[Row]:
        for row in saved:
            if row.ended_at is not None and row.waits_for is not None and row.host is not None:
                self.changes.workflows.add(row.id)
            elif row.ended_at is not None and row.host is None and row.parent_id is not None:
                self.changes.workflows.add(row.parent_id)
        return saved

    def _follow_workflows(self, ids: Collection[int] = ()) -> None:
        """Each verb that may end a job finishes with this. It is a loop, as a tree can be deep."""
        pending, now = self.changes.workflows, self.time
        pending.update(ids)
        while pending:
            wanted = pending.copy()
            pending.clear()
            rows = self._lock(wanted)
            locked = self._exist(wanted - {row.id for row in rows})
            if ended := [row.id for row in rows if row.ended_at is not None]:
                rest = f"{_UNENDED} IN :ids AND ended_at IS NULL"
                parents = dict(self._select(("id", "parent_id"), rest, ids=ended))
                steps = self._lock(parents)
                self._apply(steps, partial(rules.cancel, now=now))
                locked += {parents[each] for each in parents.keys() - {s.id for s in steps}}
            stopped = filter(self._has_stopped, rows)
            self._note_ends(super()._apply(stopped, lambda row: row._replace(host=None)))
            self._apply(filter(self._may_wake, rows), partial(rules.wake, now=now))
            if locked:
                sql = "INSERT INTO yatta_job_hints (workflow_id) SELECT id FROM new"
                self._execute(sql, (("id",), [(each,) for each in locked]))
                self.changes.has_locked_hints = True

    def _has_stopped(self, row: Row) -> bool:
        rest = f"{_UNENDED} = :id LIMIT 1"
        return row.host == ITS_STEPS and not self._select(("1",), rest, id=row.id)

    def _may_wake(self, row: Row) -> bool:
        if row.state != WAITING or row.host is not None:
            return False
        waits = WaitsFor.of(row.waits_for)
        if waits.event:
            rest = "FROM yatta_job_events WHERE job_id = :id AND name = :name AND number = :number"
            return bool(
                self._select(("1",), rest, id=row.id, name=waits.event[0], number=waits.event[1])
            )
        first, last = waits.steps or (0, 0)
        # From the last, which ends last, so as not to wade through PostgreSQL's dead entries.
        rest = f"{_UNENDED} = :id AND id BETWEEN :first AND :last ORDER BY id DESC LIMIT 1"
        is_parked = row.hold == rules.IN_WORKFLOW
        return is_parked and not self._select(("1",), rest, id=row.id, first=first, last=last)

    def _exist(self, ids: Collection[int]) -> list[int]:
        rest = "FROM yatta_jobs WHERE id IN :ids"
        return [job_id for (job_id,) in self._select(("id",), rest, ids=list(ids))] if ids else []


def _without_traceback(row: Row) -> Row:
    match parsed(row.error):
        case {"type_name": str(type_name), "message": str(message)}:
            return row._replace(error=error_json(type_name, message[:200]))
    return row
