"""Jobs together with calls, batches, timeouts and subsystems that come and go."""

import asyncio
import os

import pytest

import yatta
from jobs import handlers
from jobs.tools import ECHO, HOLD, WORK, errors, sql, until, until_job
from support.door import is_running
from yatta.jobs import JobCancelledError, JobFailedError, JobQueue, _host, _planner

BATCHED = yatta.ref("work", "batched")


async def test_jobs_form_batches_and_each_has_its_own_outcome(host, client, ledger):
    items = [[ledger.path, what] for what in ("a", "raise", "unstorable", "b", "give up")]
    made = await client.options(max_attempts=2, backoff_ms=0).enqueue_many(BATCHED, items)
    wrong = await client.options(max_attempts=1).enqueue(BATCHED, 1, 2)
    await host()
    a, raised, unstored, b, gave_up = [
        await until_job(client, j, lambda j: j.ended_at) for j in made
    ]
    assert (a.result, b.result, unstored.state) == (["a", 5], ["b", 5], "done")
    assert (errors(raised), errors(gave_up)) == (["ValueError"] * 2, ["GiveUp"])
    with pytest.raises(JobFailedError, match="attempt 1"):
        await client.wait(wrong.id)


async def test_a_batch_that_crashes_costs_only_the_job_at_fault(host, client, ledger):
    once = await client.options(max_attempts=1).enqueue(BATCHED, [ledger.path, "once"])
    items = [[ledger.path, what] for what in ("a", "crash", "b")]
    made = await client.options(max_attempts=2, backoff_ms=0).enqueue_many(BATCHED, items)
    await host()
    once, a, crash, b = [await until_job(client, j, lambda j: j.ended_at) for j in (once, *made)]
    assert (errors(once), errors(crash)) == (["WorkerCrashError"], ["WorkerCrashError"] * 2)
    assert errors(a) == errors(b) == [None]


@pytest.mark.parametrize("fault", ["raise", "crash"])
async def test_split_on_failure_reruns_even_jobs_with_one_attempt(host, client, fault):
    once, picky = client.options(max_attempts=1), yatta.ref("work", "picky")
    *innocent, bad = await once.enqueue_many(picky, ["good"] * 31 + [fault])
    await host()
    assert {await client.wait(job.id) for job in innocent} == {"good"}
    with pytest.raises(JobFailedError):
        await client.wait(bad.id)


async def test_a_lingering_job_keeps_no_worker_from_other_jobs(host, client):
    await host()
    lingering = await client.enqueue(yatta.ref("work", "lingering"), 0)
    await until_job(client, lingering, lambda job: job.state == "running")
    await client.wait((await client.enqueue(ECHO)).id)


async def test_cancelling_a_job_leaves_the_rest_of_its_batch(host, client, ledger):
    kept, dropped = await client.enqueue_many(BATCHED, [[ledger.path, "hold"], [ledger.path, "b"]])
    await host()
    await ledger.until("began")
    await client.cancel(dropped.id)
    with pytest.raises(JobCancelledError):
        await client.wait(dropped.id)
    await client.retry(dropped.id)
    ledger.release()
    assert (await client.wait(kept.id), await client.wait(dropped.id)) == (["hold", 2], ["b", 1])
    assert errors(await client.get(kept.id)) == [None]


async def test_a_timeout_is_the_jobs_or_the_subsystems_or_the_queues(host, start):
    timed = yatta.define_subsystem("timed", "jobs.handlers", timeout_ms=120_000)
    jobs = await host(await start(WORK, timed), timeout_ms=180_000)
    for queue, subsystem, minutes in (
        (jobs.options(timeout_ms=60_000), "timed", 1),
        (jobs, "timed", 2),
        (jobs, "work", 3),
    ):
        job = await queue.enqueue(yatta.ref(subsystem, "identity"))
        assert round((await jobs.wait(job.id))[3] / 60_000) == minutes


@pytest.mark.parametrize("workload", ["cpu", "io"])
async def test_a_retry_waits_until_work_that_ignores_its_timeout_is_killed(
    host, start, ledger, workload
):
    work = yatta.define_subsystem("work", "jobs.handlers", workload=workload)
    counts = {f"{kind}_workers": 2 * (kind == workload) for kind in ("cpu", "io")}
    jobs = await host(await start(work, kill_grace_ms=500, drain_timeout_ms=0, **counts))
    await jobs.options(timeout_ms=300, backoff_ms=0).enqueue(handlers.hang, ledger.path)
    first = await ledger.until("began")
    await ledger.until("began", 2)
    assert not is_running(first.pid)


async def test_a_job_behind_a_call_is_not_timed_until_it_begins(host, start, ledger):
    runtime = await start(WORK)
    jobs = await host(runtime)
    call = runtime.submit(handlers.hold, ledger.path)
    await ledger.until("began")
    job = await jobs.options(timeout_ms=1_000, max_attempts=1).enqueue(handlers.identity)
    with pytest.raises(TimeoutError):
        await jobs.wait(job.id, timeout_ms=1_200)
    ledger.release()
    assert (await call, (await jobs.wait(job.id))[1]) == (1, 1)


async def test_a_job_that_is_stuck_behind_a_call_goes_to_an_idle_host(
    host, start, client, ledger, monkeypatch
):
    monkeypatch.setattr(_planner, "_PATIENCE_S", 0.1)
    await host(idle := await start(WORK))
    idle.pause_work()
    await host(busy := await start(WORK, drain_timeout_ms=0))
    call = busy.submit(handlers.hold, ledger.path)
    await ledger.until("began")
    job = await client.options(max_attempts=1).enqueue(ECHO)
    await until_job(client, job, lambda job: job.state == "running")
    idle.resume_work()
    await client.wait(job.id, timeout_ms=10_000)
    assert errors(await client.get(job.id)) == [None]
    ledger.release()
    await call


@pytest.mark.parametrize("is_alone", [True, False])
async def test_a_job_that_no_other_host_takes_gets_its_turn_behind_slow_calls(
    host, start, database, monkeypatch, is_alone
):
    monkeypatch.setattr(_planner, "_PATIENCE_S", 0.2)
    monkeypatch.setattr(_host, "_YIELD_S", 0.1)
    runtime = await start(WORK, drain_timeout_ms=0, task_timeout_ms=0)
    if not is_alone:
        await host(runtime, subsystems=[])
    jobs = await host(runtime)
    calls = [runtime.submit(handlers.sleep, 0.5) for _ in range(40)]
    await jobs.wait((await jobs.enqueue(ECHO)).id)
    assert not calls[-1].done()
    for call in calls:
        call.cancel()
    assert (sql(database, "SELECT claims FROM yatta_jobs") == [(1,)]) or not is_alone


async def test_jobs_take_turns_with_calls(host, start, client, ledger):
    runtime = await start(WORK, drain_timeout_ms=0)
    await client.enqueue_many(yatta.ref("work", "exclusive"), [[ledger.path, 0, 0.01]] * 2_000)
    await host(runtime)
    await ledger.until("ended", 20)
    for _ in range(3):
        assert await runtime.submit(handlers.same, 1) == 1
    assert len(ledger.entries("began")) < 1_000


@pytest.mark.parametrize(
    ("own", "shared"), [({"max_queue": 8}, {}), ({}, {"max_queue": 8}), ({}, {"max_queue_mb": 0.5})]
)
async def test_jobs_that_are_claimed_ahead_leave_room_for_calls(host, start, client, own, shared):
    work = yatta.define_subsystem("work", "jobs.handlers", **own)
    runtime = await start(work, drain_timeout_ms=0, **shared)
    made = await client.enqueue_many(yatta.ref("work", "nap"), ["x" * 50_000] * 200)
    jobs = await host(runtime)
    last = asyncio.create_task(jobs.wait(made[-1].id))
    while not last.done():
        await runtime.run(handlers.same, 1)
        await asyncio.wait([last], timeout=0.02)


async def test_what_was_claimed_ahead_goes_back_if_a_job_turns_out_slow(host, client, ledger):
    items = [None] * 300 + [ledger.path] + [None] * 300
    made = await client.enqueue_many(yatta.ref("work", "quick_unless"), items)
    await host()
    await ledger.until("began")
    await host()

    async def only_the_slow_one_is_left():
        left = await client.list(state="running") + await client.list(state="waiting")
        return [job.id for job in left] == [made[300].id]

    await until(only_the_slow_one_is_left)
    assert {len(job.attempts) for job in await client.list(limit=1000)} == {1}


async def test_async_jobs_run_side_by_side_up_to_max_running(host, start, client, tmp_path):
    work = yatta.define_subsystem("work", "jobs.handlers", workload="io")
    (folder := tmp_path / "met").mkdir()
    made = [await client.enqueue(yatta.ref("work", "meet"), str(folder), 6) for _ in range(8)]
    jobs = await host(await start(work, cpu_workers=0, io_workers=1), max_running=5)
    await until(lambda: len(os.listdir(folder)) == 5)
    assert len(await jobs.list(state="waiting")) == 3
    (folder / "sixth").touch()
    await asyncio.gather(*(jobs.wait(job.id) for job in made))


async def test_a_subsystem_that_comes_and_goes(host, start, client, ledger):
    runtime = await start(drain_timeout_ms=0)
    await host(runtime)
    job = await client.enqueue(HOLD, ledger.path)
    await runtime.register_subsystem(WORK)
    await ledger.until("began")
    await runtime.unregister_subsystem("work")
    await until_job(client, job, lambda job: job.state == "waiting")
    ledger.release()
    await runtime.register_subsystem(WORK)
    assert await client.wait(job.id) == 1


async def test_a_name_in_subsystems_that_the_runtime_lacks_is_logged(host, caplog):
    await host(subsystems=["work", "wrok"])
    assert [r.getMessage().count("'wrok'") for r in caplog.records if r.name == "yatta"] == [1]


async def test_arguments_that_the_runtime_refuses_fail_the_job(database, start):
    runtime = await start(WORK, max_payload_bytes=10_000)
    async with JobQueue(database, runtime=runtime) as jobs:
        job = await jobs.options(backoff_ms=0).enqueue(ECHO, "x" * 20_000)
        with pytest.raises(JobFailedError, match="PayloadError"):
            await jobs.wait(job.id)
