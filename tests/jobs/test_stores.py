"""What the stores make of their surroundings: URLs, drivers, encodings, and others' locks."""

import asyncio
import subprocess
import sys
import tomllib
import traceback
from collections import Counter
from contextlib import AsyncExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import pytest

import yatta
from jobs.postgres import free_port
from jobs.tools import ECHO, HOLD, WORK, connect, sql, until
from yatta.jobs import JobQueue
from yatta.jobs._planner import ClaimPlanner
from yatta.jobs._rows import AttemptReport, Head, Verdict
from yatta.jobs._stores.location import store_maker

LOCKS = pytest.mark.parametrize("lock", ["FOR SHARE", "FOR UPDATE"])
ONLY_POSTGRES = pytest.mark.parametrize("database", ["postgres"], indirect=True)


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://127.0.0.1:{port}?user=me@localhost&password=s3cret",
        "postgresql://127.0.0.1:{port}?password=s3cret&user=me@localhost",
        "postgresql://127.0.0.1:{port}/db&password=s3cret",
        "postgresql://127.0.0.1:{port}/db;password=s3cret",
    ],
)
def test_a_url_that_puts_its_password_in_another_setting_is_refused(template):
    with pytest.raises(ValueError, match="URL") as caught:
        JobQueue(template.format(port=free_port())).blocking.list()
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://",
        "postgres:///db?host=/run/postgresql",
        "postgresql://%2Frun%2Fpostgresql/db",
        "postgresql://me%40corp:p%40ss@host:5432/db?sslmode=require",
        "postgresql://me:a?b:c#d@host/db",
        "postgresql://me@[::1]:5432,other:5433/db",
        "postgresql://host?user=me%40corp&password=secret",
        "postgresql://host/?user=me@corp&password=secret",
        "postgresql://host/db?user=me@corp&password=secret",
        # In each of these an earlier @ or / has settled where the user's name ends.
        "postgresql://me:secret@host?application_name=web@1",
        "postgresql://?host=/run/postgresql&user=me@corp",
        "postgresql://me:a?b=c@host/db",
    ],
)
def test_a_url_that_libpq_reads_as_it_was_meant_is_taken(url):
    JobQueue(url)  # this opens nothing


@pytest.mark.parametrize(
    "lack",
    [
        "sys.modules['psycopg'] = None",
        "sys.modules |= dict.fromkeys(['psycopg_c', 'psycopg_binary', 'psycopg.pq._pq_ctypes'])",
    ],
    ids=["psycopg", "libpq"],
)
def test_without_a_driver_one_line_says_what_to_install(lack):
    code = f"import sys; {lack}; from yatta._cli import main; main()"
    url = f"postgresql://me:s3cret@127.0.0.1:{free_port()}/db"
    command = [sys.executable, "-c", code, "jobs", "migrate", "--database", url]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    [line] = done.stderr.splitlines()
    assert (done.returncode, 'pip install "psycopg[binary]"' in line) == (1, True)


def test_the_oldest_psycopg_lets_a_silent_server_be_noticed():
    """Before 3.2.11, the wait that is written in C never reports that nothing has come."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    [requirement] = project["optional-dependencies"]["postgres"]
    assert tuple(map(int, requirement.partition(">=")[2].split("."))) >= (3, 2, 11)


@pytest.mark.parametrize("encoding", ["UTF-16le", "UTF-16be"])
async def test_a_queue_can_share_a_utf16_database(tmp_path, start, encoding):
    path = str(tmp_path / "app.db")
    yatta.db.connect(path, [f"PRAGMA encoding = '{encoding}'; CREATE TABLE notes (text)"]).close()
    jobs = JobQueue(path, runtime=await start(WORK))
    with connect(path) as db:
        joined = await jobs.options(connection=db, unique="é").enqueue(ECHO, "é🙂")
        db.commit()
    assert (await jobs.options(unique="é").enqueue(ECHO)).id == joined.id
    async with jobs:
        assert await jobs.wait(joined.id) == [["é🙂"], {}]
    assert sql(path, "PRAGMA encoding") == [(encoding,)]


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
async def test_a_trigger_of_the_applications_hides_no_outcome(database, client):
    """The store tells whether it has written every success by counting the rows that changed."""
    plain = await client.enqueue(ECHO)
    sql(database, "CREATE TABLE audit (id)")
    sql(
        database,
        "CREATE TRIGGER audited AFTER UPDATE ON yatta_jobs "
        "BEGIN INSERT INTO audit VALUES (new.id); END",
    )
    unique = await client.options(unique="a").enqueue(ECHO)
    store = store_maker(database)()
    with closing(store), store.transaction(writes=True):
        claimed, _ = store.claim(store.heads()[0], "host", 2, 2)
        store.settle([AttemptReport(*job[:2], Verdict.SUCCEEDED) for job in claimed], lambda: 0)
    assert [(await client.get(job.id)).state for job in (plain, unique)] == ["done", "done"]


@LOCKS
@ONLY_POSTGRES
async def test_a_lock_on_a_running_job_holds_up_no_other(database, client, host, ledger, lock):
    await host()
    locked = await client.options(max_attempts=1).enqueue(HOLD, ledger.path)
    await ledger.until("began")
    with connect(database) as db:
        db.execute(f"SELECT 1 FROM yatta_jobs WHERE id = {locked.id} {lock}")
        ledger.release()
        await client.wait((await client.enqueue(ECHO)).id)
        assert (await client.get(locked.id)).state == "running"
    assert await client.wait(locked.id) == 1


@LOCKS
@ONLY_POSTGRES
async def test_a_lock_on_a_waiting_job_holds_up_no_other(database, client, host, lock):
    locked, behind = await client.enqueue_many(ECHO, range(2))
    with connect(database) as db:
        db.execute(f"SELECT 1 FROM yatta_jobs WHERE id = {locked.id} {lock}")
        jobs = await host()
        await client.wait(behind.id)
        cancelling = asyncio.create_task(jobs.cancel(locked.id))
        await jobs.wait((await jobs.enqueue(ECHO)).id)
        assert not cancelling.done()
    await cancelling
    await jobs.wait((await jobs.retry(locked.id)).id)


@LOCKS
@ONLY_POSTGRES
async def test_a_lock_on_a_schedule_holds_up_no_other(database, client, start, lock):
    jobs = JobQueue(database, runtime=await start(WORK))
    for name in "locked", "other":
        jobs.schedule(name, ECHO, cron="0 0 1 1 *", args=[name])

    async def done():
        return sorted(job.args[0] for job in await client.list(state="done"))

    async with jobs:
        await until(lambda: len(sql(database, "SELECT 1 FROM yatta_job_schedules")) == 2)
    sql(database, "UPDATE yatta_job_schedules SET settled_until = 0")
    async with AsyncExitStack() as stack:
        with connect(database) as db:
            db.execute(f"SELECT 1 FROM yatta_job_schedules WHERE name = 'locked' {lock}")
            await stack.enter_async_context(jobs)
            assert await until(done) == ["other"]
            await jobs.wait((await jobs.enqueue(ECHO, "plain")).id)
        await until(lambda: len(sql(database, "SELECT 1 FROM yatta_jobs WHERE state = 'done'")) > 2)
    assert await done() == ["locked", "other", "plain"]


@LOCKS
@ONLY_POSTGRES
async def test_a_lock_on_a_job_to_be_deleted_holds_up_no_other(database, client, host, lock):
    def ids():
        return [str(job_id) for (job_id,) in sql(database, "SELECT id FROM yatta_jobs")]

    locked, other = await client.enqueue_many(ECHO, range(2))
    for job in locked, other:
        await client.cancel(job.id)
    with connect(database) as db:
        db.execute(f"SELECT 1 FROM yatta_jobs WHERE id = {locked.id} {lock}")
        await host(keep_ms=1)
        await client.enqueue(ECHO)
        await until(lambda: ids() == [locked.id])
    await until(lambda: not ids())


def test_a_read_does_not_wait_for_the_transaction_that_keeps_a_file_out_of_wal_mode(tmp_path):
    jobs = JobQueue(path := str(tmp_path / "shop.db")).blocking
    with connect(path) as db:
        job = jobs.options(connection=db).enqueue(ECHO)
        db.commit()
        db.execute("BEGIN IMMEDIATE")
        assert jobs.get(job.id).state == "waiting"
        db.commit()
    jobs.enqueue(ECHO)
    assert sql(path, "PRAGMA journal_mode") == [("wal",)]


def test_a_head_that_stays_locked_is_left_for_the_next_regular_poll():
    planner, head = ClaimPlanner(None), Head("work", "echo", 0, False, 0, 1, 4, 2)
    capacity = SimpleNamespace(limits={"pool": 1}, batch_size=1, linger_ms=0, max_ahead=0)
    polls_at_once = []
    for _ in range(3):
        planner.set_heads([head])
        planner.choose({head[:2]: capacity}, Counter, 0, lambda *_: (0, None))
        polls_at_once.append(planner.needs_heads)
    assert polls_at_once == [True, False, False]
