"""One host, from a job's claim to its end."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

import yatta
from jobs import handlers
from jobs.tools import ECHO, WORK, errors, sql, until, until_job
from yatta.jobs import JobCancelledError, JobFailedError, JobQueue
from yatta.jobs._control import queue_control_of


async def test_results(host, client):
    jobs = await host()
    job = await client.enqueue(ECHO, "a\0é\ud800", key=(1, 2))
    assert await client.wait(job.id) == [["a\0é\ud800"], {"key": [1, 2]}]
    done = await jobs.get(job.id)
    [attempt] = done.attempts
    assert (done.state, attempt.error, attempt.worker_id) == ("done", None, "cpu-1")
    assert done.enqueued_at <= attempt.began_at <= attempt.ended_at
    assert await jobs.cancel(job.id) == await jobs.retry(job.id) == done

    job = await jobs.enqueue(handlers.identity)
    job_id, number, _, remaining_ms = await jobs.wait(job.id)
    assert (job_id, number, round(remaining_ms / 60_000)) == (job.id, 1, 30)

    assert await jobs.wait((await jobs.enqueue(handlers.same, None)).id) is None
    job = await jobs.enqueue(handlers.unstorable)
    with pytest.raises(yatta.PayloadError, match=r"is done.*result\[0\] is of type complex"):
        await jobs.wait(job.id)
    assert (await jobs.get(job.id)).state == "done"
    with pytest.raises(RuntimeError, match="await"):
        jobs.blocking.wait(job.id)

    made = await jobs.enqueue_many(handlers.same, range(1000))
    assert await asyncio.gather(*(jobs.wait(job.id) for job in made)) == list(range(1000))


async def test_each_kind_of_failure_costs_one_attempt(host, start, ledger):
    work = yatta.define_subsystem("work", "jobs.handlers", retries=5)
    jobs = await host(await start(work))
    twice = jobs.options(max_attempts=2, backoff_ms=0)

    job = await twice.enqueue(handlers.fail_until, 4)
    with pytest.raises(JobFailedError, match="attempt 2: KeyError: 'attempt 2'") as caught:
        await jobs.wait(job.id)
    assert caught.value.job.args == [4]
    assert "in fail_until" in caught.value.job.attempts[0].error.traceback
    [failure] = (await queue_control_of(jobs).summary()).failures
    assert (failure.id, failure.type_name) == (job.id, "KeyError")
    await jobs.retry(job.id)
    assert await jobs.wait(job.id) == 4
    assert errors(await jobs.get(job.id)) == ["KeyError"] * 3 + [None]

    job = await twice.enqueue(handlers.crash_once)
    await jobs.wait(job.id)
    assert errors(await jobs.get(job.id)) == ["WorkerCrashError", None]

    job = await twice.enqueue(handlers.give_up)
    with pytest.raises(JobFailedError, match="attempt 1: GiveUp: no such order"):
        await jobs.wait(job.id)

    job = await twice.options(timeout_ms=100).enqueue(handlers.hold, ledger.path)
    with pytest.raises(JobFailedError) as caught:
        await jobs.wait(job.id)
    assert errors(caught.value.job) == ["TaskTimeoutError"] * 2

    job = await jobs.options(backoff_ms=600_000).enqueue(handlers.fail_until, 2)
    job = await until_job(jobs, job, lambda job: errors(job) == ["KeyError"])
    assert job.state == "waiting"
    assert timedelta(minutes=4) < job.run_at - job.enqueued_at < timedelta(minutes=11)


async def test_jobs_run_by_priority_then_age_and_never_early(host, client, ledger):
    note, hold = yatta.ref("work", "note"), yatta.ref("work", "hold")
    ledger.release()
    never = await client.options(priority=100, delay_ms=10**9).enqueue(note, ledger.path)
    plain = [await client.enqueue(each, ledger.path) for each in (note, hold, note, hold)]
    low = await client.options(priority=-1).enqueue(hold, ledger.path)
    high = await client.options(priority=1).enqueue(note, ledger.path)
    jobs = await host(max_running=1)
    await jobs.wait(low.id)
    assert [e.job_id for e in ledger.entries("began")] == [job.id for job in (high, *plain, low)]
    when = datetime.now(UTC) + timedelta(milliseconds=100)
    soon = await jobs.options(run_at=when).enqueue(ECHO)
    await jobs.wait(soon.id)
    assert (await jobs.get(soon.id)).attempts[0].began_at >= soon.run_at == when
    assert await jobs.get(never.id) == never


async def test_a_retry_after_a_cancel_waits_for_the_work_to_stop(host, start, client, ledger):
    await host(await start(WORK, cpu_workers=2, on_cancel="abandon"))
    job = await client.enqueue(yatta.ref("work", "hold"), ledger.path)
    job = await until_job(client, job, lambda job: job.progress == (1, 2))
    assert (job.state, job.attempts[0].ended_at) == ("running", None)
    assert job.attempts[0].worker_id.startswith("cpu-")
    assert (await client.cancel(job.id)).state == "cancelled"
    assert (await client.retry(job.id)).state == "waiting"
    await client.wait((await client.enqueue(ECHO)).id)  # the other worker is free
    assert ledger.events() == [("began", 1)]
    ledger.release()
    assert await client.wait(job.id) == 2
    assert ledger.events() == [("began", 1), ("ended", 1), ("began", 2), ("ended", 2)]


async def test_cancel_stops_a_running_job_from_either_side(host, client, ledger):
    jobs = await host()
    for count, queue in enumerate((jobs, client), 1):
        job = await jobs.enqueue(handlers.hold, ledger.path)
        await ledger.until("began", count)
        await queue.cancel(job.id)
        with pytest.raises(JobCancelledError):
            await jobs.wait(job.id)
        await ledger.until("ended", count)
        job = await until_job(jobs, job, lambda job: job.attempts[0].ended_at)
        assert (job.state, errors(job)) == ("cancelled", ["JobCancelledError"])


async def test_a_bad_row_runs_nothing_and_holds_up_no_other(host, client, database, tmp_path):
    await client.enqueue(yatta.ref("os", "system"), f"touch {tmp_path}/ran")
    await client.enqueue(yatta.ref("work", "os.system"), f"touch {tmp_path}/ran")
    await client.enqueue(yatta.ref("work", "_note"), f"{tmp_path}/ran", "event")
    values = ["'{'", "'[1, 2]'", "'null'", f"'{'[' * 100_000}'"]
    if database.endswith(".db"):
        values += ["x'80049500ff'", "CAST(x'5b5b22ff225d2c7b7d5d' AS TEXT)"]
    *corrupt, untidy, good = await client.enqueue_many(ECHO, range(len(values) + 2))
    for job, value in zip(corrupt, values, strict=True):
        sql(database, f"UPDATE yatta_jobs SET arguments = {value} WHERE id = {job.id}")
    rubbish = (
        "error = '[', earlier_attempts = '[1]', progress = '7', began_at = -1, timeout_ms = -1"
    )
    sql(database, f"UPDATE yatta_jobs SET {rubbish} WHERE id = {untidy.id}")
    jobs = await host()
    for job in untidy, good:
        assert await jobs.wait(job.id) == [job.args, {}]
    for job in corrupt:
        with pytest.raises(JobFailedError, match="corrupt"):
            await jobs.wait(job.id)
    assert [job.args for job in await jobs.list(state="failed")] == [[]] * len(corrupt)
    assert len(await jobs.list(state="waiting")) == 3
    assert not (tmp_path / "ran").exists()


async def test_no_number_or_host_in_a_row_holds_up_the_rest(host, client, database, tmp_path):
    columns = "claims", "attempt", "attempts_left", "max_attempts", "backoff_ms", "timeout_ms"
    changes = [f"{name} = {n}" for name in (*columns, "began_at") for n in (2**63 - 1, -(2**63))]
    (bystander := tmp_path / "bystander").touch()
    changes += [f"run_at = {-(2**63)}", f"host = '{bystander}'", "host = '../bystander'"]
    fail_until = yatta.ref("work", "fail_until")
    made = await client.options(backoff_ms=0).enqueue_many(fail_until, [2] * len(changes))
    for job, change in zip(made, changes, strict=True):
        sql(database, f"UPDATE yatta_jobs SET {change} WHERE id = {job.id}")
    await host()
    for job in made:
        await until_job(client, job, lambda job: job.ended_at)
    assert bystander.exists()


async def test_a_host_claims_only_what_it_can_begin(host, start, ledger):
    other = yatta.define_subsystem("other", "support.jobs")
    runtime = await start(WORK, other, drain_timeout_ms=0)
    jobs = await host(runtime, subsystems=["work"])
    foreign = await jobs.enqueue(yatta.ref("other", "echo"), 1)
    runtime.pause_work()
    first, *rest = await jobs.enqueue_many(handlers.hold, [ledger.path] * 3)
    assert await jobs.get(first.id) == first
    runtime.resume_work()
    await ledger.until("began")
    assert await jobs.list(state="waiting") == [*rest[::-1], foreign]


@pytest.mark.parametrize("runtime_stops_first", [False, True])
async def test_a_clean_shutdown_costs_nothing(database, start, ledger, runtime_stops_first):
    runtime = await start(WORK, cpu_workers=2, drain_timeout_ms=0)
    async with JobQueue(database, runtime=runtime) as jobs:
        again = await jobs.options(max_attempts=2).enqueue(handlers.hold, ledger.path)
        once = await jobs.options(max_attempts=1).enqueue(handlers.hold, ledger.path)
        await ledger.until("began", 2)
        if runtime_stops_first:
            await runtime.shutdown()
    later = await jobs.get(again.id)
    assert (later.state, later.attempts, later.run_at) == ("waiting", (), again.run_at)
    once = await jobs.get(once.id)
    assert (once.state, errors(once)) == ("failed", ["RuntimeClosedError"])


async def test_leaving_drains_and_a_queue_can_be_entered_again(database, start, ledger):
    jobs = JobQueue(database, runtime=await start(WORK))
    async with jobs:
        with pytest.raises(RuntimeError, match="already"):
            await jobs.__aenter__()
        running = await jobs.enqueue(handlers.hold, ledger.path)
        await ledger.until("began")
        queue_control_of(jobs).stop_claiming()
        later = await jobs.enqueue(ECHO)
        asyncio.get_running_loop().call_soon(ledger.release)
    assert [job.state for job in await jobs.list()] == ["waiting", "done"]
    assert await jobs.wait(running.id) == 1
    async with jobs:
        await jobs.wait(later.id)


async def test_an_entry_that_is_cancelled_claims_nothing(database, start):
    jobs = JobQueue(database, runtime=await start(WORK))
    entering = asyncio.create_task(jobs.__aenter__())
    await asyncio.sleep(0)
    # The database thread has entered the queue by the time it answers, but the loop has not heard.
    job = jobs.blocking.options(max_attempts=1).enqueue(ECHO)
    entering.cancel()
    with pytest.raises(asyncio.CancelledError):
        await entering
    assert await jobs.get(job.id) == job
    async with jobs:
        await jobs.wait(job.id)


async def test_entering_needs_a_running_runtime(database):
    with pytest.raises(RuntimeError, match="needs a runtime"):
        await JobQueue(database).__aenter__()
    with pytest.raises(yatta.RuntimeClosedError, match="async with runtime, jobs"):
        await JobQueue(database, runtime=yatta.create_runtime()).__aenter__()


async def test_missed_ticks_make_one_job_however_many_hosts(database, start, client):
    runtime = await start(WORK)

    async def run_two_hosts(**changes):
        queues = [JobQueue(database, runtime=runtime) for _ in range(2)]
        for queue in queues:
            queue.schedule("report", ECHO, **{"cron": "0 0 1 1 *", "args": [1]} | changes)
        async with queues[0], queues[1]:
            for queue in queues:  # after a round of its own, it has seen to its schedules
                await queue.cancel((await queue.enqueue(yatta.ref("no", "one"))).id)
            made = [job for job in await client.list() if job.handler == "echo"]
            return [await client.wait(job.id) for job in made]

    assert await run_two_hosts() == []
    sql(database, "UPDATE yatta_job_schedules SET settled_until = 0")
    assert await run_two_hosts() == [[[1], {}]]
    sql(database, "UPDATE yatta_job_schedules SET settled_until = 0")
    assert await run_two_hosts(cron="0 0 2 1 *") == [[[1], {}]]  # a changed one owes nothing


async def test_old_jobs_are_deleted_and_failed_ones_later(host, client, database):
    made = await client.enqueue_many(yatta.ref("no", "one"), range(1105))
    hour = 3_600 * 10**6
    for where, state, hours in (
        (f"> {made[3].id}", "done", 2),
        (f"= {made[3].id}", "failed", 5),
        (f"= {made[2].id}", "failed", 3),
        (f"= {made[1].id}", "cancelled", 0),
    ):
        ended = f"state = '{state}', ended_at = enqueued_at - {hours * hour}"
        sql(database, f"UPDATE yatta_jobs SET {ended} WHERE id {where}")
    await host(keep_ms=3_600_000)
    await until(lambda: sql(database, "SELECT count(*) FROM yatta_jobs")[0][0] <= 3)
    assert [job.state for job in await client.list()] == ["failed", "cancelled", "waiting"]
