"""A job is not charged for what another did to their worker."""

from collections import Counter

import pytest

import yatta
from jobs import handlers
from jobs.tools import errors, until, until_job
from support.door import is_running
from yatta.db import DatabaseError
from yatta.jobs import JobFailedError
from yatta.jobs._control import queue_control_of

IO_WORK = yatta.define_subsystem("work", "jobs.handlers", workload="io")


@pytest.fixture
async def runtime(start):
    options = {"io_concurrency": 256, "drain_timeout_ms": 0, "kill_grace_ms": 2_000}
    return await start(IO_WORK, cpu_workers=0, io_workers=1, **options)


async def test_the_job_that_crashes_a_worker_is_found_by_halves(host, runtime, client, ledger):
    name = yatta.ref("work", "hold_async")
    once = await client.options(max_attempts=1).enqueue(name, ledger.path)
    innocent = await client.options(max_attempts=2).enqueue_many(name, [ledger.path] * 199)
    poison = client.options(max_attempts=2, backoff_ms=0)
    poison = await poison.enqueue(yatta.ref("work", "segfault_after"), ledger.path, 200)
    await host(runtime)
    await ledger.until("crashed")
    await ledger.until("began", 300)  # half of them at once, and calls still have a worker
    await runtime.run(handlers.pid)
    ledger.release()
    workers = Counter([await client.wait(job.id) for job in innocent])
    assert len(workers) <= 10
    assert {tuple(errors(await client.get(job.id))) for job in innocent} == {(None,)}
    with pytest.raises(JobFailedError, match=r"attempt 2: WorkerCrashError: .* SIGSEGV"):
        await client.wait(poison.id)
    with pytest.raises(JobFailedError, match=r"attempt 1: WorkerCrashError: .*segfault_after"):
        await client.wait(once.id)
    assert [each.job_id for each in ledger.entries("began")].count(once.id) == 1


async def test_a_stuck_thread_leaves_the_other_jobs_their_own_deadlines(host, start, ledger):
    options = {"drain_timeout_ms": 0, "kill_grace_ms": 1_000}
    runtime = await start(IO_WORK, cpu_workers=0, io_workers=1, **options)
    jobs = await host(runtime)
    blocked = await jobs.enqueue(handlers.hang, ledger.path)
    innocent = await jobs.options(max_attempts=1).enqueue(handlers.hold_async, ledger.path)
    stuck = (await ledger.until("began", 2)).pid
    await jobs.cancel(blocked.id)

    async def has_successor():
        return await runtime.run(handlers.pid) != stuck

    await until(has_successor)
    ledger.release()
    assert await jobs.wait(innocent.id) == stuck
    await until(lambda: not is_running(stuck))


async def test_a_job_whose_worker_is_killed_for_another_runs_again_at_no_cost(host, start, ledger):
    work = yatta.define_subsystem("work", "jobs.handlers", workload="io", on_timeout="kill")
    jobs = await host(await start(work, cpu_workers=0, io_workers=1, drain_timeout_ms=0))
    endless = jobs.options(timeout_ms=0, max_attempts=2)
    innocent = await endless.enqueue(handlers.hold_async, ledger.path)
    blocked = await jobs.enqueue(handlers.hang, ledger.path)
    await ledger.until("began", 2)
    await jobs.cancel(blocked.id)
    await ledger.until("began", 3)
    ledger.release()
    assert errors(await until_job(jobs, innocent, lambda job: job.ended_at)) == [None]


async def test_a_job_that_times_out_behind_a_blocked_loop_is_not_charged(host, start, ledger):
    jobs = await host(await start(IO_WORK, cpu_workers=0, io_workers=1))
    await jobs.enqueue(handlers.block_the_loop, ledger.path)
    innocent = await jobs.options(timeout_ms=2_000).enqueue(handlers.hold_async, ledger.path)
    assert errors(await until_job(jobs, innocent, lambda job: job.ended_at)) == [None]


async def test_calls_leave_a_worker_with_jobs_at_the_first_renewal_that_fails(
    host, runtime, ledger, monkeypatch
):
    def fail(*_):
        raise DatabaseError("The database is away.")

    jobs = await host(runtime, lease_ms=600_000)
    job = await jobs.enqueue(handlers.hold_async, ledger.path)
    holder = (await ledger.until("began")).pid
    keeper = queue_control_of(jobs)._host._keeper
    with monkeypatch.context() as patch:
        patch.setattr(keeper._leases, "renew", fail)
        keeper._renew_now.set()

        async def has_successor():
            return await runtime.run(handlers.pid) != holder

        await until(has_successor)
    ledger.release()
    assert await jobs.wait(job.id) == holder
    assert await jobs.wait((await jobs.enqueue(handlers.pid)).id) != holder
