"""The verbs of a store, in the SQL that both databases understand. See table.py."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

from yatta.jobs import _rules as rules
from yatta.jobs._filter import Filter
from yatta.jobs._history import in_next_generation
from yatta.jobs._rows import (
    CANCELLED,
    ITS_STEPS,
    RUNNING,
    STATES,
    AttemptReport,
    NewJob,
    Row,
    ScheduleRow,
    Verdict,
)
from yatta.jobs._schedules import Schedule
from yatta.jobs._stores.enqueue import Inserted
from yatta.jobs._stores.leases import Handlers
from yatta.jobs._stores.migrations import ENDED_ROOT, FAILED_STEP, HAS_KEY, MAY_EXPIRE
from yatta.jobs._stores.searches import Searches
from yatta.jobs._stores.table import IS_FREE, MAX_ROWS, SKIP_LOCKED, chunks

# What `rules.settle` makes of a plain success, without reading the row first. The test of the state
# is written so that it cannot use an index, or PostgreSQL might walk through every running job.
_SUCCEEDED = (
    "id", "claims", "began_at", "stopped_at", "worker_id", "progress", "result", "result_types",
)  # fmt: skip
_SUCCEED = f"""
UPDATE yatta_jobs SET state = 'done', host = NULL, ended_at = :now,
    {", ".join(f"{name} = new.{name}" for name in _SUCCEEDED[2:])}
FROM new WHERE yatta_jobs.id = new.id AND yatta_jobs.claims = new.claims
    AND state || '' = 'running' AND coalesce(unique_key, limit_name, ordered_in) IS NULL
    AND {IS_FREE}"""
_EXPIRED = (
    f"FROM yatta_jobs INDEXED BY yatta_jobs_expiring WHERE {MAY_EXPIRE} AND expires_at <= :now"
)


class Store(Searches):
    # For clients.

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
        for some in chunks(list(ids)):
            rows = self._rows("id IN :ids", Row._fields, ids=some)
            for row in rows if only_ended else self._with_progress(rows):
                found[row.id] = None if only_ended and row.ended_at is None else row
        return found

    def latest_failures(self, limit: int) -> list[Row]:
        rows = [
            row
            for where in (f"state = 'failed' AND {ENDED_ROOT}", FAILED_STEP)
            for row in self._rows(f"{where} ORDER BY ended_at DESC LIMIT :limit", limit=limit)
        ]
        return sorted(rows, key=lambda row: row.ended_at or 0, reverse=True)[:limit]

    def cancel(self, job_id: int) -> None:
        self.cancel_all([job_id])

    def retry(self, job_id: int, accepts_changes: bool = False) -> None:
        self._apply(self._wait_for([job_id]), lambda row: self._retried(row, accepts_changes))

    # For an operator. Each of the first three returns how many jobs it has changed.

    def cancel_all(self, ids: list[int]) -> int:
        """It also counts those that were cancelled already, as a workflow's steps are with it."""
        rows = self._wait_for(ids)
        cancelled = self._apply(rows, lambda row: rules.cancel(row, self.time))
        self._follow_workflows()
        return len(cancelled) + sum(row.state == CANCELLED and bool(row.parent_id) for row in rows)

    def retry_all(self, ids: list[int]) -> int:
        rows = self._wait_for(ids)
        count = len(self._apply((row for row in rows if not row.unique_key), self._retried))
        for row in (each for each in rows if each.unique_key):  # one may take another's key
            with suppress(ValueError):
                count += len(self._apply([row], self._retried))
        return count

    def delete_all(self, ids: list[int]) -> int:
        return self._delete(ids, lambda state, _: state in STATES)

    def lock_if_still(self, which: Filter, ids: list[int]) -> list[int]:
        """Those that have not left the filter since they were found."""
        return [
            row.id
            for row in self._wait_for(ids)
            if (row.state in which.states or (row.state == CANCELLED and row.parent_id))
            and not (which.is_root and row.parent_id)
            and which.error in (None, row.error_type)
            and (which.ended_by is None or (row.ended_at or 0) <= which.ended_by)
        ]

    def pauses(self) -> list[str]:
        return [name for (name,) in self._select(("name",), "FROM yatta_job_pauses ORDER BY name")]

    def pause(self, name: str) -> None:
        sql = "INSERT INTO yatta_job_pauses (name, paused_at) VALUES (:name, :now)"
        self._execute(f"{sql} ON CONFLICT DO NOTHING", name=name, now=self.time)
        self.changes.paused.append(name)
        self.changes.needs_poll = True

    def resume(self, name: str) -> None:
        """To resume a subsystem resumes each of its handlers."""
        pauses = self.pauses()
        if whole := next((each for each in pauses if name.startswith(f"{each}.")), None):
            raise ValueError(
                f"All of {whole!r} is paused. Resume that, and pause what should wait."
            )
        ended = [each for each in pauses if f"{each}.".startswith(f"{name}.")]
        self._execute("DELETE FROM yatta_job_pauses WHERE name IN :keys", keys=ended)
        self.changes.needs_poll = True

    def fire_now(self, schedule: Schedule) -> int:
        """Make a job between two ticks. Returns its id."""
        self._add_schedule(schedule)
        if (row := self._lock_schedule(schedule.name)) is None:
            raise ValueError("This schedule is making a job right now.")
        for last in self._rows("id = :id", id=row.job_id) if row.job_id else ():
            if last.ended_at is None:
                raise ValueError(
                    f"The last job of this schedule, {last.id}, is still {last.state}."
                )
        job_id = self.insert([schedule.job]).rows[0].id
        self._save_schedule(row._replace(job_id=job_id, job_definition=schedule.definition))
        return job_id

    def _wait_for(self, ids: list[int]) -> list[Row]:
        return self._rows("id IN :ids FOR NO KEY UPDATE", ids=ids)

    def _retried(self, row: Row, accepts_changes: bool = False) -> Row:
        if row.parent_id is not None:
            raise ValueError(
                f"Job {row.id} is a step, and cannot be retried by itself. "
                f"Retry its workflow, job {row.parent_id}."
            )
        # The lock on a rival keeps it from ending without seeing that this job is behind it.
        rest = f"unique_key = :key AND {HAS_KEY} AND id <> :id FOR SHARE"
        rivals = self._rows(rest, key=row.unique_key, id=row.id) if row.unique_key else []
        new = rules.retry(row, rivals, self.time)
        accepted_id = self._select(("max(id)",), "FROM yatta_jobs")[0][0] if accepts_changes else 0
        return row if new is row else in_next_generation(new, accepted_id)

    # For a host's producer.

    def settle(self, reports: Sequence[AttemptReport], jitter: Callable[[], float]) -> set[int]:
        """Apply what a host says of its attempts. Returns the jobs whose rows were locked."""
        others = [each for each in reports if each.verdict is not Verdict.SUCCEEDED]
        if successes := [each for each in reports if each.verdict is Verdict.SUCCEEDED]:
            new = [each[:2] + each[3:9] for each in successes]
            self.changes.ended += (each.id for each in successes)
            self.changes.workflows.update(each.parent_id for each in successes if each.parent_id)
            if self._execute(_SUCCEED, (_SUCCEEDED, new), now=self.time) < len(new):
                others += successes
        rows = self._lock({each.id for each in others})
        latest = {each[:2]: each for each in others}
        parkings = {
            row.id: report.parking
            for row in rows
            if (report := latest.get((row.id, row.claims)))
            and report.parking
            and row.state == RUNNING
        }
        waits = self._park((row for row in rows if row.id in parkings), parkings)
        rows = [row for row in rows if row.id in waits or row.id not in parkings]

        def settled(row: Row) -> Row:
            if row.id in waits:
                return rules.park(row, waits[row.id].stored(), waits[row.id].until)
            report = latest.get((row.id, row.claims))
            return rules.settle(row, report, self.time, jitter()) if report else row

        self._apply(rows, settled)
        self._follow_workflows()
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

    def survey(self) -> tuple[set[str], bool, bool]:
        """The hosts that hold a job, and whether `admit_by_key` and `expire` have work to do."""
        rest = (
            "FROM yatta_jobs WHERE host IS NOT NULL GROUP BY host UNION ALL SELECT 'key hints' "
            "WHERE EXISTS (SELECT 1 FROM yatta_job_hints WHERE unique_key IS NOT NULL) "
            f"UNION ALL SELECT 'expired' WHERE EXISTS (SELECT 1 {_EXPIRED})"
        )
        found = {host for (host,) in self._select(("host",), rest, now=self.time)}
        return found - {"key hints", "expired", ITS_STEPS}, "key hints" in found, "expired" in found

    def expire(self) -> list[Row]:
        """Fail up to `MAX_ROWS` of the jobs that have waited too long, and return them."""
        rest = f"{_EXPIRED} ORDER BY expires_at LIMIT {MAX_ROWS} {SKIP_LOCKED}"
        rows = self._lock(job_id for (job_id,) in self._select(("id",), rest, now=self.time))
        expired = self._apply(rows, lambda row: rules.expire(row, self.time))
        self._follow_workflows()
        return expired

    def take_over(self, dead: Collection[str], jitter: Callable[[], float]) -> list[Row]:
        """End the attempts of these hosts. Returns their jobs, as they are now."""
        self._forget_hosts(dead)
        rows = self._lock([job_id for host in dead for job_id, _ in self.held_by(host)])
        lost = [row for row in rows if row.host in dead]
        lost = self._apply(lost, lambda row: rules.lose(row, self.time, jitter()))
        self._follow_workflows()
        return lost

    def prunable(self, keep_ms: float, limit: int) -> list[int]:
        """Up to `limit` jobs in each state that are old enough to be deleted."""
        rest = (
            f"FROM yatta_jobs INDEXED BY yatta_jobs_ended WHERE {ENDED_ROOT} AND state = :state "
            "AND ended_at < :time AND host IS NULL ORDER BY ended_at LIMIT :limit"
        )
        return [
            job_id
            for state, time in rules.prune_times(keep_ms, self.time).items()
            for (job_id,) in self._select(("id",), rest, state=state, time=time, limit=limit)
        ]

    def prune(self, ids: Sequence[int], keep_ms: float) -> None:
        """Delete those of these jobs that nobody has retried since they were found."""
        before = rules.prune_times(keep_ms, self.time)
        self._delete(ids, lambda state, ended_at: ended_at < before.get(state, 0))

    def _delete(self, ids: Sequence[int], is_wanted: Callable[[str, int], bool]) -> int:
        """Each goes with all its steps. Returns how many did."""
        columns = "id", "state", "ended_at", "waits_for IS NOT NULL"
        rest = f"FROM yatta_jobs WHERE id IN :ids AND {ENDED_ROOT} AND host IS NULL"
        found = self._select(columns, f"{rest} FOR UPDATE SKIP LOCKED", ids=list(ids))
        trees = [
            [job_id, *(self._descendants(job_id) if is_workflow else ())]
            for job_id, state, ended_at, is_workflow in found
            if is_wanted(state, ended_at)
        ]
        for table, column in ("yatta_jobs", "id"), ("yatta_job_events", "job_id"):
            sql = f"DELETE FROM {table} WHERE {column} IN :ids"
            self._execute(sql, ids=[job_id for tree in trees for job_id in tree])
        return len(trees)

    def schedules(self) -> list[ScheduleRow]:
        found = self._select(ScheduleRow._fields, "FROM yatta_job_schedules")
        return list(map(ScheduleRow._make, found))

    def fire(self, schedule: Schedule, *, declares: bool) -> int | None:
        """Make a job if a tick is due. Returns the next tick, or None if the row was locked."""
        self._add_schedule(schedule)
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

    def _add_schedule(self, schedule: Schedule) -> None:
        self._execute(
            "INSERT INTO yatta_job_schedules (name, definition, settled_until) "
            "SELECT :name, :definition, :now WHERE NOT EXISTS "
            "(SELECT 1 FROM yatta_job_schedules WHERE name = :name) ON CONFLICT DO NOTHING",
            name=schedule.name,
            definition=schedule.definition,
            now=self.time,
        )

    def _lock_schedule(self, name: str) -> ScheduleRow | None:
        rest = f"FROM yatta_job_schedules WHERE name = :name {SKIP_LOCKED}"
        return next(
            map(ScheduleRow._make, self._select(ScheduleRow._fields, rest, name=name)), None
        )

    def _save_schedule(self, row: ScheduleRow) -> None:
        changes = ", ".join(f"{name} = :{name}" for name in row._fields[1:])
        sql = f"UPDATE yatta_job_schedules SET {changes} WHERE name = :name"
        self._execute(sql, **row._asdict())

    @abstractmethod
    def _forget_hosts(self, hosts: Collection[str]) -> None: ...
