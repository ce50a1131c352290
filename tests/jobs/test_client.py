"""What any process can do with a queue, with no runtime."""

import asyncio
import os
import pickle
import sqlite3
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

import yatta
from jobs import handlers
from jobs.postgres import free_port
from jobs.tools import ECHO, WORK, connect, is_postgres, sql, until
from yatta.db import DatabaseError
from yatta.jobs import JobCancelledError, JobNotFoundError, JobQueue
from yatta.jobs._control import queue_control_of


async def test_a_job_is_stored_as_it_was_given(client):
    values = [None, True, 2**70, -0.5, "a\0b \ud800 é 🙂 ' \" \\ %s :x", {"z": [], "a": {}}]
    job = await client.enqueue(ECHO, *values, pair=(1, 2), function="f")
    assert (job.graph_id, job.handler, job.state) == ("work", "echo", "waiting")
    assert (job.args, job.kwargs) == (values, {"pair": [1, 2], "function": "f"})
    assert (job.attempts, job.result, job.progress, job.ended_at) == ((), None, None, None)
    assert abs(job.enqueued_at - datetime.now(UTC)) < timedelta(minutes=5)
    assert await client.get(job.id) == client.blocking.get(job.id) == job
    assert pickle.loads(pickle.dumps(job)) == job
    job.args.clear()
    assert job.args == values
    with pytest.raises(AttributeError):
        job.state = "done"


async def test_what_cannot_be_stored_is_refused(client):
    circular = []
    circular.append(circular)
    for value in 1j, {1: 2, "a": 3}, float("nan"), {(1,)}, circular, "x" * 2**20:
        with pytest.raises(yatta.PayloadError, match=r"work\.echo cannot be stored"):
            await client.enqueue(ECHO, value)
    with pytest.raises(yatta.PayloadError):
        await client.enqueue_many(ECHO, [1, 2, 3j])
    assert await client.list() == []
    assert len((await client.enqueue(ECHO, "x" * (2**20 - 20))).args[0]) == 2**20 - 20


async def test_only_a_handler_can_be_enqueued(database):
    jobs = JobQueue(database, runtime=yatta.create_runtime(subsystems=[WORK]))
    assert (await jobs.enqueue(handlers.same, 1)).handler == "same"
    for function in os.system, lambda: None, handlers._note:
        with pytest.raises(yatta.HandlerNotFoundError):
            await jobs.enqueue(function)
    with pytest.raises(TypeError, match="generator"):
        await jobs.enqueue(handlers.numbers)
    with pytest.raises(yatta.HandlerNotFoundError, match="no runtime"):
        await JobQueue(database).enqueue(handlers.same, 1)
    with pytest.raises(ValueError, match="handler"):
        await jobs.enqueue(yatta.ref("work", "a\0b"))


async def test_concurrent_callers_each_get_their_own_jobs(client):
    calls = [client.enqueue(ECHO, n) for n in range(100)]
    calls += [client.options(unique=str(n)).enqueue(ECHO, n) for n in range(100, 110)]
    *singles, many = await asyncio.gather(*calls, client.enqueue_many(ECHO, range(110, 700)))
    made = [*singles, *many]
    assert [job.args for job in made] == [[n] for n in range(700)]
    assert set(await client.list(limit=1000)) == set(made)
    assert await client.enqueue_many(ECHO, []) == []


async def test_list_pages_from_the_newest(client):
    made = await client.enqueue_many(ECHO, range(7))
    cancelled = [await client.cancel(job.id) for job in made[::2]]
    assert [job.id for job in await client.list(limit=3)] == [job.id for job in made[:3:-1]]
    first = await client.list(state="cancelled", limit=3)
    rest = client.blocking.list(state="cancelled", after=first[-1].id)
    assert first + rest == cancelled[::-1]
    assert await client.list(state="done") == []


async def test_cancel_retry_and_wait(client, database):
    job = await client.options(delay_ms=60_000).enqueue(ECHO)
    assert job.run_at - job.enqueued_at == timedelta(minutes=1)
    with pytest.raises(TimeoutError, match="not cancelled"):
        await client.wait(job.id, timeout_ms=1)
    with pytest.raises(TimeoutError, match="not cancelled"):
        client.blocking.wait(job.id, timeout_ms=1)
    assert await client.retry(job.id) == job
    waiting = asyncio.create_task(client.wait(job.id))
    await client.get(job.id)
    cancelled = JobQueue(database).blocking.cancel(job.id)
    with pytest.raises(JobCancelledError):
        await waiting
    assert await client.cancel(job.id) == cancelled
    retried = await client.retry(job.id)
    assert (retried.state, retried.ended_at, retried.run_at < job.run_at) == ("waiting", None, True)


async def test_an_unknown_id(client):
    for method in client.get, client.wait, client.cancel, client.retry:
        for job_id in "404", "", "1 OR 1", "9" * 30, "²":
            with pytest.raises(JobNotFoundError):
                await method(job_id)
        with pytest.raises(TypeError, match="string"):
            await method(404)


async def test_a_unique_key_is_held_until_its_job_ends(client):
    unique = client.options(unique="a\0" * 10_000)
    first = await unique.enqueue(ECHO, 1)
    again = await unique.enqueue(yatta.ref("other", "handler"), 2)
    assert (again.id, again.args, again.duplicate, first.duplicate) == (first.id, [1], True, False)
    await client.cancel(first.id)
    second = await unique.enqueue(ECHO, 3)
    assert not second.duplicate
    with pytest.raises(ValueError, match=f"job {second.id}, which has the same unique key"):
        await client.retry(first.id)
    with pytest.raises(ValueError, match="unique"):
        await unique.enqueue_many(ECHO, [1])


def test_rivals_make_the_tables_once_and_one_unique_job(database):
    def enqueue(_):
        return JobQueue(database).blocking.options(unique="key").enqueue(ECHO)

    with ThreadPoolExecutor(6) as threads:
        made = list(threads.map(enqueue, range(6)))
    assert len({job.id for job in made}) == [job.duplicate for job in made].count(False) == 1


async def test_a_job_commits_or_rolls_back_with_the_applications_transaction(client, database):
    sql(database, "CREATE TABLE orders (id integer)")
    with connect(database) as db:
        db.execute("INSERT INTO orders VALUES (1)")  # the queue's tables do not exist yet
        dropped = client.blocking.options(connection=db).enqueue(ECHO, "dropped")
        db.rollback()
        assert await client.list() == []
        kept = await client.options(connection=db, unique="k").enqueue(ECHO, "kept")
        assert (await client.options(connection=db, unique="k").enqueue(ECHO)).duplicate
        many = client.blocking.options(connection=db).enqueue_many(ECHO, [1, 2])
        assert await client.list() == []
        db.commit()
    assert await client.list() == [*many[::-1], kept]
    with pytest.raises(JobNotFoundError):
        await client.get(dropped.id)


async def test_an_open_transaction_holds_up_only_what_it_must(client, database):
    earlier = await client.enqueue(ECHO)
    with connect(database) as db:
        held = client.blocking.options(connection=db, unique="k").enqueue(ECHO)
        rival = asyncio.create_task(client.options(unique="k").enqueue(ECHO))
        for _ in range(2):
            assert await client.get(earlier.id) == earlier
        if is_postgres(database):
            await client.enqueue(ECHO)
        assert not rival.done()
        db.commit()
    assert (await rival).id == held.id


async def test_a_connection_must_be_to_the_queues_database(client, database, tmp_path):
    with pytest.raises(TypeError, match="connection must be"):
        client.options(connection=database)
    other = database.partition("options=")[0] if is_postgres(database) else f"{tmp_path}/other.db"
    with connect(other.rstrip("?&")) as db, pytest.raises(ValueError, match="connection"):
        await client.options(connection=db).enqueue(ECHO)


async def test_an_async_connection_with_its_own_row_factory(postgres):
    import psycopg.rows

    jobs = JobQueue(postgres)
    async with await psycopg.AsyncConnection.connect(
        postgres, row_factory=psycopg.rows.dict_row
    ) as db:
        job = await jobs.options(connection=db).enqueue(ECHO, 1)
        assert await jobs.list() == []
        with pytest.raises(TypeError, match="await"):
            jobs.blocking.options(connection=db).enqueue(ECHO)
    assert await jobs.list() == [job]


async def test_a_cancelled_enqueue_ends_only_when_it_has_let_go_of_the_connection(postgres):
    jobs = JobQueue(postgres)
    with connect(postgres) as db, connect(postgres) as rival:
        await jobs.options(connection=db).enqueue(ECHO)
        db.rollback()
        rival.execute("LOCK TABLE yatta_job_format")
        enqueuing = asyncio.create_task(jobs.options(connection=db).enqueue(ECHO))
        blockers = f"SELECT pg_blocking_pids({db.info.backend_pid})"
        await until(lambda: rival.execute(blockers).fetchone()[0])
        for _ in range(3):
            enqueuing.cancel()
            await asyncio.sleep(0)
        has_ended_early = enqueuing.done()
        rival.rollback()
        with pytest.raises(asyncio.CancelledError):
            await enqueuing
        db.rollback()
        db.commit()
    assert (has_ended_early, await jobs.list()) == (False, [])


def test_a_queue_shares_a_file_with_the_applications_migrations(tmp_path):
    path, migrations = tmp_path / "app.db", ["CREATE TABLE a (x)"]
    jobs = JobQueue(path)
    db = yatta.db.connect(path, migrations)
    db.row_factory, db.text_factory = sqlite3.Row, bytes
    with yatta.db.transaction(db):
        job = jobs.blocking.options(connection=db).enqueue(ECHO)
    db.close()
    yatta.db.connect(path, [*migrations, "CREATE TABLE b (x)"]).close()
    assert jobs.blocking.list() == [job]
    names = {name for (name,) in sql(str(path), "SELECT tbl_name FROM sqlite_master")}
    assert {n for n in names if not n.startswith("yatta_job")} == {"a", "b", "yatta_migrations"}


async def test_a_newer_format_is_refused_untouched(client, database):
    await client.enqueue(ECHO)
    sql(database, "UPDATE yatta_job_format SET version = 3")
    with pytest.raises(DatabaseError, match="format 3"):
        await JobQueue(database).enqueue(ECHO)
    with connect(database) as db, pytest.raises(DatabaseError, match="format 3"):
        JobQueue(database).blocking.options(connection=db).enqueue(ECHO)
    assert sql(database, "SELECT count(*) FROM yatta_jobs") == [(1,)]


async def test_the_summary(client):
    client.schedule("yearly", ECHO, cron="0 0 1 1 *")
    assert (await queue_control_of(client).summary()).handlers == ()
    await client.cancel((await client.enqueue_many(ECHO, range(3)))[0].id)
    summary = await queue_control_of(client).summary()
    assert summary.counts == {"waiting": 2, "running": 0, "done": 0, "failed": 0, "cancelled": 1}
    assert summary.handlers[0].oldest_wait_ms >= 0
    assert [(s.name, s.next_tick.month, s.next_tick.day) for s in summary.schedules] == [
        ("yearly", 1, 1)
    ]


def test_a_bad_option():
    for options, message in [
        ({"delay_ms": -1}, "delay_ms"),
        ({"delay_ms": 1, "run_at": datetime.now(UTC)}, "not both"),
        ({"run_at": datetime.now(UTC).replace(tzinfo=None)}, "time zone"),
        ({"priority": 101}, "priority"),
        ({"max_attempts": 0}, "max_attempts"),
        ({"unique": 7}, "unique"),
        ({"retries": 1}, "no option 'retries'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            JobQueue("never-opened.db").options(**options)


def test_a_bad_url_never_shows_its_password(caplog):
    for template in [
        "mysql://me:s3cret@127.0.0.1:{port}/db",
        "host=127.0.0.1 port={port} password=s3cret",
        "postgresql+psycopg://me:s3cret@127.0.0.1:{port}/db",
        "postgresql://me:a@s3cret@127.0.0.1:{port}/db",
        "postgresql://me:s3cret/a@127.0.0.1:{port}/db",
        "postgresql://me:s3cret%zz@127.0.0.1:{port}/db",
        "postgresql://me:s3cret@127.0.0.1:{port}/db?nonsense=1",
        "postgresql://me:s3cret@127.0.0.1:{port}/db",
        "postgresql://127.0.0.1:{port}/db?password=s3cret&connect_timeout=soon",
        "postgresql://me:s3cret@127.0.0.1:99999/db",
    ]:
        url = template.format(port=free_port())
        with pytest.raises((ValueError, DatabaseError)) as caught:
            JobQueue(url).blocking.enqueue(ECHO)
        assert "s3cret" not in "".join(traceback.format_exception(caught.value)) + caplog.text


def test_a_bad_path(tmp_path):
    with pytest.raises(ValueError, match="memory"):
        JobQueue(":memory:")
    with pytest.raises(DatabaseError, match="folder does not exist"):
        JobQueue(tmp_path / "missing" / "jobs.db").blocking.enqueue(ECHO)
