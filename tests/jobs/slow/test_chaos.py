"""Poisons, cancellations and restarts on the io pool. No job is charged for another's fault."""

import os
from collections import Counter
from random import Random

import pytest

import yatta
from jobs.serving.service import STARTED, launch
from jobs.tools import errors, until, until_job

ROUNDS = 150 if "YATTA_SOAK" in os.environ else 9
MAIN = """
import os, yatta
work = yatta.define_subsystem("work", "jobs.handlers", workload="io")
runtime = yatta.create_runtime(subsystems=[work], cpu_workers=0, io_workers=1)
jobs = yatta.jobs.JobQueue(os.environ["DATABASE"], runtime=runtime)
"""
DOZE, HANG, SEGFAULT = (yatta.ref("work", name) for name in ("doze", "hang", "segfault_after"))


@pytest.mark.timeout(120 + 10 * ROUNDS)
async def test_soak_no_innocent_job_is_charged(tmp_path, database, client, ledger):
    async def poison():
        quickly = client.options(max_attempts=2, backoff_ms=0)
        poisons.append(await quickly.enqueue(SEGFAULT, ledger.path, 0))

    async def cancel_a_blocked_thread():
        job = await client.enqueue(HANG, ledger.path)
        await until(lambda: job.id in {each.job_id for each in ledger.entries("began")})
        await client.cancel(job.id)

    async def restart():
        assert await server.restart() == "complete"

    (tmp_path / "main.py").write_text(MAIN)
    random, innocent, once, poisons = Random(0), [], [], []
    async with launch("work", tmp_path, database, "--processes", 2) as server:
        await server.logged(STARTED)
        for _ in range(ROUNDS // 3):
            for fault in random.sample([poison, cancel_a_blocked_thread, restart], 3):
                for jobs, attempts, count in (innocent, 2, 30), (once, 1, 3):
                    view = client.options(max_attempts=attempts)
                    for _ in range(count):
                        jobs.append(await view.enqueue(DOZE, ledger.path, random.uniform(0, 1.5)))
                await until_job(client, once[-1], lambda job: job.state != "waiting")
                await fault()
        innocent, once, poisons = [
            [await until_job(client, job, lambda job: job.ended_at) for job in jobs]
            for jobs in (innocent, once, poisons)
        ]
        assert await server.stop() == 0
    began = Counter(each.job_id for each in ledger.entries("began"))
    assert {(job.state, *errors(job)) for job in innocent} == {("done", None)}
    assert 1 < max(began[job.id] for job in innocent) <= 21
    assert {tuple(errors(job)) for job in poisons} == {("WorkerCrashError",) * 2}
    assert {tuple(errors(job)) for job in once} <= {(None,), ("WorkerCrashError",)}
    assert max(began[job.id] for job in once) == 1
    print(f"{len(innocent)} innocent jobs began {sum(began[job.id] for job in innocent)} times.")
