"""Jobs with one `unique` key."""

import asyncio
from contextlib import closing
from datetime import timedelta

import pytest

import yatta
from jobs import handlers
from jobs.tools import ECHO, HOLD, WORK, connect, is_postgres, sql, until, until_job
from yatta.jobs._stores.location import store_maker


async def test_a_job_follows_one_that_has_begun(host, start, client, ledger):
    await host(await start(WORK, cpu_workers=2))
    keyed = client.options(unique="key")
    first = await keyed.enqueue(HOLD, ledger.path)
    await ledger.until("began")
    assert (await keyed.options(on_duplicate="skip").enqueue(ECHO)).id == first.id
    second, third = await keyed.enqueue(HOLD, ledger.path), await keyed.enqueue(ECHO)
    assert (second.duplicate, third.duplicate, third.id) == (False, True, second.id)
    await client.wait((await client.enqueue(ECHO)).id)  # the other worker is free
    assert await client.get(second.id) == second
    ledger.release()
    await client.wait(second.id)
    assert [event for event, _ in ledger.events()] == ["began", "ended"] * 2


async def test_a_job_that_waits_for_its_next_attempt_has_begun(host, client):
    await host()
    keyed = client.options(unique="key", backoff_ms=600_000)
    first = await keyed.enqueue(yatta.ref("work", "fail_until"), 2)
    await until_job(client, first, lambda job: job.attempts and job.state == "waiting")
    second = await keyed.enqueue(ECHO, 2)
    await client.wait((await client.enqueue(ECHO)).id)
    assert await client.get(second.id) == second
    await client.cancel(first.id)
    assert await client.wait(second.id) == [[2], {}]


async def test_a_cancelled_job_keeps_its_key_until_it_has_stopped(host, start, client, ledger):
    await host(await start(WORK, cpu_workers=2, on_cancel="abandon"))
    keyed = client.options(unique="key", on_duplicate="skip")
    first = await keyed.enqueue(HOLD, ledger.path)
    await ledger.until("began")
    await client.cancel(first.id)
    second = await keyed.enqueue(HOLD, ledger.path)
    await client.cancel(second.id)
    await client.retry(second.id)
    await client.wait((await client.enqueue(ECHO)).id)
    assert ledger.events() == [("began", 1)]
    ledger.release()
    await client.wait(second.id)
    assert [event for event, _ in ledger.events()] == ["began", "ended"] * 2


async def test_a_job_can_enqueue_its_own_next_turn(host, client, database):
    jobs = await host()
    await jobs.options(unique="turns").enqueue(handlers.take_turn, database, 0)

    async def all_done():
        return len(done := await client.list(state="done")) == 4 and done

    assert [job.result for job in await until(all_done)] == [3, 2, 1, 0]


async def test_replace_gives_a_waiting_job_new_arguments_and_a_new_time(host, client, database):
    debounced = client.options(unique="key", on_duplicate="replace")
    first = await debounced.options(delay_ms=60_000).enqueue(ECHO, "old")
    with connect(database) as db:
        later = debounced.options(delay_ms=120_000, connection=db)
        second = await later.enqueue(ECHO, "é\0")
        db.commit()
    assert (second.id, second.duplicate, second.args) == (first.id, True, ["é\0"])
    assert second.run_at - first.run_at >= timedelta(minutes=1)
    with pytest.raises(ValueError, match=r"is for work\.echo"):
        await debounced.enqueue(HOLD, "other")
    assert (await client.get(first.id)).args == ["é\0"]
    await host()
    await debounced.enqueue(ECHO, "new")
    assert await client.wait(first.id) == [["new"], {}]
    with pytest.raises(ValueError, match="on_duplicate"):
        client.options(on_duplicate="drop")


async def test_a_duplicate_cannot_begin_until_the_callers_transaction_ends(host, client, database):
    first, other = await client.options(unique="key").enqueue(ECHO), await client.enqueue(ECHO)
    with connect(database) as db:
        assert (await client.options(unique="key", connection=db).enqueue(ECHO)).id == first.id
        await host()
        if is_postgres(database):  # SQLite has no other writer meanwhile
            await client.wait(other.id)
        assert not (await client.get(first.id)).attempts
        db.commit()
    await client.wait(first.id)


async def test_a_job_that_is_committed_after_the_one_in_front_has_ended_runs(postgres, ledger):
    jobs = yatta.jobs.JobQueue(postgres)
    runtime = yatta.create_runtime(subsystems=[WORK], cpu_workers=1, io_workers=0)
    async with runtime, yatta.jobs.JobQueue(postgres, runtime=runtime):
        first = await jobs.options(unique="key").enqueue(HOLD, ledger.path)
        await ledger.until("began")
        with connect(postgres) as db:
            second = await jobs.options(unique="key", connection=db).enqueue(ECHO)
            ledger.release()
            await jobs.wait(first.id)
            db.commit()
        await jobs.wait(second.id)


async def test_transactions_that_overlap_cannot_keep_a_duplicate_from_running(postgres, start):
    jobs = yatta.jobs.JobQueue(postgres, runtime=await start(WORK))
    first = await jobs.options(unique="key").enqueue(ECHO)
    with connect(postgres) as one, connect(postgres) as other:
        await jobs.options(unique="key", connection=one).enqueue(ECHO)
        pair = [one, other]

        async def hand_the_lock_on():
            if not (await jobs.options(unique="key", connection=pair[1]).enqueue(ECHO)).duplicate:
                pair[1].commit()  # or the next enqueue would wait for it
            pair[0].commit()
            pair.reverse()
            return len(await jobs.list(state="done")) >= 2

        async with jobs:
            await until(hand_the_lock_on)
    assert (await jobs.get(first.id)).state == "done"


async def test_an_enqueue_that_meets_a_claim_follows_the_job(postgres):
    jobs = yatta.jobs.JobQueue(postgres)
    first = await jobs.options(unique="key").enqueue(ECHO)
    waiters = "SELECT 1 FROM pg_locks WHERE NOT granted AND pid = {}"
    with connect(postgres) as db, closing(store_maker(postgres)()) as store:
        with store.transaction(writes=True):
            store.claim(store.heads()[0], "host", 1, 1)
            waiters = waiters.format(db.info.backend_pid)
            second = asyncio.create_task(jobs.options(unique="key", connection=db).enqueue(ECHO))
            await until(lambda: sql(postgres, waiters))
        assert (await second).id != first.id


async def test_a_key_that_cannot_be_released_holds_up_no_other(postgres, start):
    jobs = yatta.jobs.JobQueue(postgres, runtime=await start(WORK))
    contested, _ = [await jobs.options(unique=key).enqueue(ECHO) for key in ("a", "b")]
    sql(postgres, "UPDATE yatta_jobs SET hold = 'unique'")
    sql(postgres, "INSERT INTO yatta_job_hints (unique_key) SELECT unique_key FROM yatta_jobs")
    with connect(postgres) as db:
        rival = await jobs.options(connection=db).enqueue(ECHO)
        key = f"(SELECT unique_key FROM yatta_jobs WHERE id = {contested.id})"
        db.execute(f"UPDATE yatta_jobs SET unique_key = {key} WHERE id = {rival.id}")
        async with jobs:
            await until(lambda: jobs.list(state="done"))
            db.rollback()
            await jobs.wait(contested.id)
