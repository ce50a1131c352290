"""The stored format, which every later release must open. See docs/reference/job-format.md."""

import asyncio
import re
from datetime import UTC, date, datetime
from pathlib import Path

import pytest

import yatta
from jobs.fixtures.make import FAR_AHEAD, FOLDER, LEDGER, SCHEDULE, VALUES
from jobs.fixtures.tables import columns_of, restore, rows_of, schema_of
from jobs.tools import ECHO, WORK, Ledger, connect, errors, is_postgres, sql, until, until_job
from yatta.db import DatabaseError
from yatta.jobs import JobQueue


async def test_format_1_opens_whole_and_its_jobs_go_on(database, start, tmp_path, monkeypatch):
    restore(database, 1)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(FOLDER.parents[1])
    Ledger(Path(LEDGER)).release()
    jobs = JobQueue(database, runtime=await start(WORK), keep_ms=10**12)
    stored = (await jobs.list())[::-1]
    done, unstored, failed, delayed, cancelled, running, running_once, due = stored
    assert [job.state for job in stored] == [
        "done", "done", "failed", "waiting", "cancelled", "running", "running", "waiting",
    ]  # fmt: skip
    assert {job.enqueued_at.date() for job in stored} == {date(2025, 5, 31)}
    assert (done.graph_id, done.handler, done.args, done.kwargs) == (
        "work",
        "echo",
        VALUES,
        {"key": 1},
    )
    assert await jobs.wait(done.id) == [VALUES, {"key": 1}]
    with pytest.raises(yatta.PayloadError):
        await jobs.wait(unstored.id)
    first, second = failed.attempts
    assert failed.enqueued_at < first.began_at < first.ended_at <= second.began_at < failed.ended_at
    assert (first.error.type_name, second.error.message) == ("KeyError", "'attempt 2'")
    assert ("in fail_until" in first.error.traceback, first.worker_id[:4]) == (True, "cpu-")
    assert (delayed.run_at, running.progress, cancelled.attempts) == (FAR_AHEAD, (1, 2), ())
    assert (await jobs.options(unique="receipt-7").enqueue(ECHO)).id == delayed.id

    jobs.schedule("yearly", ECHO, **SCHEDULE)
    async with jobs:
        assert await jobs.wait(due.id) == [["due"], {}]
        assert await jobs.wait(running.id) == 2
        assert errors(await until_job(jobs, running_once, lambda job: job.ended_at)) == ["HostLost"]
        assert await jobs.wait((await jobs.retry(failed.id)).id) == 3
        assert await jobs.wait((await jobs.retry(cancelled.id)).id) == [["cancelled"], {}]
        tick, *rest = await jobs.list()  # the schedule is known to be the same, so it is owed one
        assert (tick.run_at, len(rest)) == (datetime(2026, 1, 1, 2, tzinfo=UTC), len(stored))
        assert await jobs.wait(tick.id) == [["é"], {}]
        assert await jobs.get(delayed.id) == delayed


async def test_the_page_names_every_table_and_index(database, client):
    await client.list()
    page = (FOLDER.parents[2] / "docs/reference/job-format.md").read_text()
    names = {name for name, _ in schema_of(database) if re.fullmatch(r"yatta_\w+", name)}
    names |= set(rows_of(database)) | set(columns_of(database, "yatta_jobs"))
    assert [name for name in names if f"`{name}`" not in page and "_pkey" not in name] == []


async def test_a_column_or_a_state_from_a_later_release_is_left_alone(database, client, host):
    strange, plain = await client.enqueue_many(ECHO, range(2))
    sql(database, "ALTER TABLE yatta_jobs ADD COLUMN later text DEFAULT 'kept'")
    sql(database, f"UPDATE yatta_jobs SET state = 'paused' WHERE id = {strange.id}")
    await host()
    await client.wait(plain.id)
    assert (await client.cancel(strange.id)).state == (await client.retry(strange.id)).state
    rows = sql(database, "SELECT state, later FROM yatta_jobs ORDER BY id")
    assert rows == [("paused", "kept"), ("done", "kept")]


async def test_a_format_that_changes_under_a_host_is_left_untouched(database, client, host, caplog):
    jobs = await host()
    job = await client.options(delay_ms=10**9).enqueue(ECHO)
    with connect(database) as db:
        db.execute("UPDATE yatta_job_format SET version = 3")
        db.execute("UPDATE yatta_jobs SET run_at = 0")
        db.commit()
    before = sql(database, "SELECT * FROM yatta_jobs")
    await until(lambda: "format 3" in caplog.text)
    for queue in jobs, client:
        with pytest.raises(DatabaseError, match="format 3"):
            await queue.cancel(job.id)
    with connect(database) as db, pytest.raises(DatabaseError, match="format 3"):
        client.blocking.options(connection=db).enqueue(ECHO)
    with pytest.raises(DatabaseError, match="format 3"):
        await host()
    assert sql(database, "SELECT * FROM yatta_jobs") == before


async def test_a_first_read_waits_while_another_makes_the_tables(database, client, monkeypatch):
    store = client._shared.thread.loop().store
    tries, transaction = [], store.transaction
    monkeypatch.setattr(store, "transaction", lambda **how: tries.append(how) or transaction(**how))
    if not is_postgres(database):
        yatta.db.connect(database).close()
    with connect(database) as db:
        lock = f"SELECT pg_advisory_xact_lock({int.from_bytes(b'yattajob')})"
        db.execute(lock if is_postgres(database) else "BEGIN IMMEDIATE")
        listing = asyncio.create_task(client.list())
        await until(lambda: len(tries) > 1 or listing.done())
    assert await listing == []


async def test_a_queue_can_come_before_the_applications_migrations(tmp_path, start):
    path, migrations = str(tmp_path / "app.db"), ["CREATE TABLE a (x)", "CREATE TABLE b (x)"]
    jobs = JobQueue(path, runtime=await start(WORK))
    async with jobs:
        assert not sql(path, "SELECT 1 FROM sqlite_master WHERE name = 'yatta_migrations'")
        yatta.db.connect(path, migrations[:1]).close()
        applied = sql(path, "SELECT * FROM yatta_migrations")
        await jobs.wait((await jobs.enqueue(ECHO)).id)
        assert sql(path, "SELECT * FROM yatta_migrations") == applied
        yatta.db.connect(path, migrations).close()
        await jobs.wait((await jobs.enqueue(ECHO)).id)
