"""Many jobs with a fault among each few, checked against the ledger that their handler writes."""

import os
from collections import Counter
from contextlib import suppress

import yatta
from jobs.tools import sql, until
from yatta.db import DatabaseError

EXCLUSIVE = yatta.ref("work", "exclusive")


class Load:
    def __init__(self, jobs, ledger):
        self._jobs, self._ledger = jobs, ledger
        self._count = 0
        self.repeatable, self.once = set(), set()

    async def add(self, count):
        """Returns once jobs are running, with the pid of the worker that last wrote the ledger."""
        numbers = range(self._count, self._count + count)
        self._count += count
        # Most are quick enough to be claimed ahead. The rest make sure that a fault hits a job.
        items = [(self._ledger.path, n, 0.04 if n % 37 == 0 else 0) for n in numbers]
        await self._enqueue(self.once, items[: count // 5], max_attempts=1)
        size = os.path.getsize(self._ledger.path)
        await self._enqueue(self.repeatable, items[count // 5 :], max_attempts=1000, backoff_ms=1)
        await until(lambda: os.path.getsize(self._ledger.path) > size)
        with open(self._ledger.path, "rb") as file:
            file.seek(size)
            return int(file.read().split(b"\n")[-2].split()[-1])

    async def _enqueue(self, ids, items, **options):
        async def attempt():
            with suppress(DatabaseError):
                return await self._jobs.options(**options).enqueue_many(EXCLUSIVE, items)

        ids.update(job.id for job in await until(attempt))

    async def check(self, database, may_overlap=False):
        """Waits for every job to end. Returns how many attempts came to nothing."""
        live = "SELECT 1 FROM yatta_jobs WHERE state IN ('waiting', 'running') LIMIT 1"
        await until(lambda: not sql(database, live))
        rows = sql(database, "SELECT id, state, attempt, host FROM yatta_jobs")
        states = {str(job_id): state for job_id, state, *_ in rows}
        began = self._ledger.entries("began")
        times_begun = Counter(each.job_id for each in began)
        ended = {each.job_id for each in self._ledger.entries("ended")}
        assert states.keys() == self.repeatable | self.once
        assert {host for *_, host in rows} == {None}
        assert {states[job_id] for job_id in self.repeatable} == {"done"}
        assert {states[job_id] for job_id in self.once} <= {"done", "failed"}
        assert {job_id for job_id, state in states.items() if state == "done"} <= ended
        assert may_overlap or self._ledger.entries("overlapped") == []
        assert [job_id for job_id in self.once if times_begun[job_id] > 1] == []
        self.uncounted = sum(max(times_begun[str(row[0])] - row[2], 0) for row in rows)
        return sum(attempt - (state == "done") for _, state, attempt, _ in rows)
