"""Handlers that wait for jobs."""

import asyncio

import pytest

import yatta
from jobs import handlers
from jobs.tools import ECHO, WORK, errors, sql, until_job
from yatta.jobs import JobFailedError
from yatta.jobs._waiting import _DEADLOCK_S


@pytest.mark.parametrize("workload", ["cpu", "io"])
async def test_a_wait_is_interrupted_and_its_worker_kept(host, start, database, ledger, workload):
    work = yatta.define_subsystem("work", "jobs.handlers", workload=workload)
    counts = {f"{kind}_workers": int(kind == workload) for kind in ("cpu", "io")}
    jobs = await host(runtime := await start(work, kill_grace_ms=600_000, **counts))
    never = await jobs.options(delay_ms=10**9).enqueue(yatta.ref("no", "one"))
    job = await jobs.enqueue(handlers.wait_for, database, never.id, ledger.path)
    began = await ledger.until("began")
    await jobs.cancel(job.id)
    await until_job(jobs, job, lambda job: job.attempts[0].ended_at)
    assert (await ledger.until("ended")).pid == began.pid == await runtime.run(handlers.pid)


@pytest.mark.parametrize(
    ("workload", "own", "queue"),
    [("cpu", {}, {}), ("io", {"max_concurrency": 1}, {}), ("io", {}, {"max_running": 1})],
)
async def test_a_wait_that_no_place_could_end_is_a_deadlock(
    host, start, database, workload, own, queue
):
    work = yatta.define_subsystem("work", "jobs.handlers", workload=workload, **own)
    counts = {f"{kind}_workers": int(kind == workload) for kind in ("cpu", "io")}
    jobs = await host(await start(work, **counts), **queue)
    parent = handlers.wait_for_child if workload == "cpu" else handlers.await_child
    job = await jobs.options(max_attempts=1).enqueue(parent, database)
    with pytest.raises(JobFailedError, match=r"deadlock.*workflow"):
        await jobs.wait(job.id)
    child, _ = await jobs.list()
    assert await jobs.wait(child.id) == 42


async def test_a_call_that_waits_in_the_only_worker_is_told_too(host, start, database):
    await host(runtime := await start(WORK))
    with pytest.raises(yatta.YattaError, match="deadlock"):
        await runtime.run(handlers.wait_for_child, database)


async def test_it_is_no_deadlock_while_another_host_has_a_place(host, start, database, ledger):
    await host(busy := await start(WORK))
    call = busy.submit(handlers.hold, ledger.path)
    await ledger.until("began")
    busy.pause_work()
    jobs = await host()
    job = await jobs.enqueue(handlers.wait_for_child, database)
    await asyncio.sleep(_DEADLOCK_S + 2)  # what is tested is that this much time passes
    ledger.release()
    await call
    busy.resume_work()
    assert (await jobs.wait(job.id), errors(await jobs.get(job.id))) == (42, [None])
    await jobs.wait((await jobs.enqueue(ECHO)).id)


async def test_a_wait_for_ones_own_follower_is_a_deadlock(host, start, database):
    jobs = await host(await start(WORK, cpu_workers=2))
    keyed = jobs.options(unique="key", max_attempts=1)
    job = await keyed.enqueue(handlers.wait_for_own_follower, database)
    with pytest.raises(JobFailedError, match="deadlock"):
        await jobs.wait(job.id)


async def test_suspects_that_wait_for_another_suspect_leave_it_a_worker(
    host, start, client, database
):
    awaited = await client.options(delay_ms=1_000).enqueue(yatta.ref("work", "same"), 42)
    waiter = yatta.ref("work", "await_job")
    waiters = [await client.enqueue(waiter, database, awaited.id) for _ in range(2)]
    sql(database, "UPDATE yatta_jobs SET max_company = 1")
    work = yatta.define_subsystem("work", "jobs.handlers", workload="io")
    await host(await start(work, cpu_workers=0, io_workers=1))
    assert [await client.wait(job.id) for job in waiters] == [42, 42]
