"""From format 1 to format 2: what is kept, who is refused, and what a crash leaves."""

import asyncio
import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import AsyncExitStack, closing
from pathlib import Path
from subprocess import PIPE

import pytest

from jobs.fixtures.tables import drop_tables, restore, rows_of, schema_of, version_of
from jobs.slow.conftest import Host
from jobs.tools import ECHO, WORK, connect, errors, is_postgres, sql, until
from yatta.db import DatabaseError
from yatta.jobs import JobQueue

HERE = Path(__file__).parent
RELEASE = "1216ff7"  # the commit of the last release that wrote format 1
MIGRATION_LOCK = int.from_bytes(b"yattajob")
# Kills itself just before the first statement of the migration that begins with its argument.
DYING_PROCESS = """
import os, signal, sys
from yatta.jobs._stores import location, migrations

def steps_from(*args, steps_from=migrations.steps_from, **kwargs):
    for statement in steps_from(*args, **kwargs):
        if statement.startswith(sys.argv[2]):
            os.kill(os.getpid(), signal.SIGKILL)
        yield statement

store = location.store_maker(sys.argv[1])()
user = "postgres_schema" if sys.argv[1].startswith("postgres") else "sqlite"
sys.modules[f"yatta.jobs._stores.{user}"].steps_from = steps_from
with store.transaction(writes=False):
    pass
"""


@pytest.fixture(scope="session")
def release_source(tmp_path_factory):
    command = ["git", "archive", RELEASE, "src"]
    try:
        archive = subprocess.check_output(command, cwd=HERE.parents[2], stderr=PIPE)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"this needs git, and a checkout whose history has the commit {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder / "src"


@pytest.fixture
async def spawn_old(release_source, database, tmp_path):
    """Starts a process of the release, which has yet to touch the database."""
    started = []

    async def spawn_old():
        log = tmp_path / f"old-{len(started)}.log"
        with log.open("w") as stderr:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, HERE / "old_process.py", database),
                stdin=PIPE,
                stdout=PIPE,
                stderr=stderr,
                env=os.environ | {"PYTHONPATH": str(release_source)},
            )
        started.append(old := Host(process, log))
        return old

    yield spawn_old
    for old in started:
        if old.process.returncode is None:
            await old.kill()


def count_jobs(database):
    return sql(database, "SELECT count(*) FROM yatta_jobs")[0][0]


async def test_a_migrated_queue_has_the_schema_of_a_new_one(database, tmp_path):
    await JobQueue(database).list()
    new = schema_of(database)
    drop_tables(database)
    old = database if is_postgres(database) else str(tmp_path / "old.db")
    restore(old, 1)
    assert schema_of(old) != new
    await JobQueue(old).list()
    assert schema_of(old) == new


async def test_no_stored_value_changes(database, client):
    restore(database, 1)
    before = rows_of(database)
    await client.list()
    after = {table: rows for table, rows in rows_of(database).items() if rows}
    for row in after["yatta_jobs"]:
        error = json.loads(row["error"]) if "error" in row else {}
        assert row.pop("error_type", None) == error.get("type_name")
    assert after == before | {"yatta_job_format": [{"version": 2}]}


@pytest.mark.parametrize("live", ["waiting", "running"])
async def test_a_cancelled_job_that_had_not_stopped_shares_its_key(database, client, host, live):
    """In format 1 such a job had given up its key, whereas in format 2 it would still have it."""
    restore(database, 1)
    [(key,)] = sql(database, "SELECT unique_key FROM yatta_jobs WHERE unique_key IS NOT NULL")
    sql(database, "DELETE FROM yatta_jobs WHERE unique_key IS NOT NULL")
    [(cancelled,), (rival,)] = sql(
        database, "SELECT id FROM yatta_jobs WHERE state = 'running' ORDER BY id DESC"
    )
    if live == "waiting":
        [(rival,)] = sql(database, "SELECT id FROM yatta_jobs WHERE state = 'waiting'")
    cancel = "state = 'cancelled', ended_at = began_at + 1"
    sql(database, f"UPDATE yatta_jobs SET {cancel} WHERE id = {cancelled}")
    shared = f"unique_key = '{key}', handler = 'echo'"
    sql(database, f"UPDATE yatta_jobs SET {shared} WHERE id IN ({cancelled}, {rival})")
    sql(database, "DELETE FROM yatta_jobs WHERE unique_key IS NULL")

    job = await client.get(str(cancelled))
    assert (job.state, errors(job), job.progress) == ("cancelled", ["HostLost"], (1, 2))
    again = await client.options(unique="receipt-7", on_duplicate="skip").enqueue(ECHO)
    assert (again.id, again.state) == (str(rival), live)
    with pytest.raises(ValueError, match="same unique key"):
        await client.retry(job.id)
    await host(keep_ms=10**12)
    await client.wait(again.id)
    assert await client.get(job.id) == job
    await client.wait((await client.retry(job.id)).id)


async def test_a_million_rows(database, client, record_property):
    restore(database, 1)
    count = 10**6
    values = {
        "state": "CASE WHEN n % 2 = 0 THEN 'waiting' ELSE 'done' END",
        "ended_at": "CASE WHEN n % 2 = 1 THEN n END",
        "unique_key": "CASE WHEN n % 10 = 0 THEN 'key ' || n END",
        "claims": "0", "attempt": "0", "attempts_left": "4", "run_at": "n", "graph_id": "'work'",
        "handler": "'echo'", "priority": "0", "max_attempts": "4", "backoff_ms": "0",
        "enqueued_at": "n", "arguments": f"'{json.dumps([['x' * 100], {}])}'",
    }  # fmt: skip
    sql(
        database,
        f"INSERT INTO yatta_jobs ({', '.join(values)}) WITH RECURSIVE numbers (n) AS "
        f"(SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {count}) "
        f"SELECT {', '.join(values.values())} FROM numbers",
    )
    began = time.monotonic()
    [last] = await client.list(limit=1)
    record_property("migration_s", took_s := time.monotonic() - began)
    print(f"Migrated {count} rows in {took_s:.1f} s")
    assert (version_of(database), count_jobs(database)) == (2, count + 8)
    assert (last.state, last.args) == ("waiting", ["x" * 100])


async def test_hosts_that_start_together_migrate_once(database, start):
    restore(database, 1)
    sql(database, "DELETE FROM yatta_jobs WHERE state = 'running'")
    runtime = await start(WORK)
    queues = [JobQueue(database, runtime=runtime, keep_ms=10**12) for _ in range(8)]
    async with AsyncExitStack() as stack:
        await asyncio.gather(*map(stack.enter_async_context, queues))
        for jobs in queues:
            await jobs.wait((await jobs.enqueue(ECHO)).id)
    found = [jobs._shared.thread.loop().store.migration.from_version for jobs in queues]
    assert (sorted(found), count_jobs(database)) == ([1] + [2] * 7, 6 + 8)


async def test_one_that_waits_its_turn_to_migrate_locks_no_table(postgres):
    """The one whose turn it is needs them all, so the two would deadlock."""
    restore(postgres, 1)
    locks_of_waiters = (
        "SELECT relation = 'yatta_job_format'::regclass FROM pg_locks WHERE pid IN "
        "(SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND NOT granted)"
    )
    with connect(postgres) as db:
        db.execute(f"SELECT pg_advisory_xact_lock({MIGRATION_LOCK})")
        listing = asyncio.create_task(JobQueue(postgres).list())
        locks = await until(lambda: sql(postgres, locks_of_waiters))
    assert len(await listing) == 8
    assert (True,) not in locks


@pytest.mark.parametrize("before", ["CREATE UNIQUE INDEX", "INSERT INTO yatta_job_format"])
async def test_one_that_is_killed_leaves_format_1_whole(database, client, spawn_old, before):
    restore(database, 1)
    sql(database, "DELETE FROM yatta_jobs WHERE state = 'running'")
    whole = schema_of(database), rows_of(database)
    dying = await asyncio.create_subprocess_exec(
        sys.executable, "-c", DYING_PROCESS, database, before
    )
    assert await dying.wait() == -signal.SIGKILL
    assert (schema_of(database), rows_of(database)) == whole
    old = await spawn_old()
    assert [await old.order("host"), await old.order("run")] == ["ok", "ok"]
    await old.stop()
    await client.enqueue(ECHO)
    assert version_of(database) == 2


@pytest.mark.parametrize("end", [Host.stop, Host.kill])
async def test_it_is_refused_until_the_old_hosts_have_gone(database, client, spawn_old, end):
    hosts = [await spawn_old(), await spawn_old()]
    assert await asyncio.gather(*(old.order("host") for old in hosts)) == ["ok", "ok"]
    before = schema_of(database)
    while hosts:
        with pytest.raises(DatabaseError, match="Stop those hosts") as alone:
            await client.enqueue(ECHO)
        with connect(database) as db, pytest.raises(DatabaseError) as joined:
            await client.options(connection=db).enqueue(ECHO)
        for message in str(alone.value), str(joined.value):
            assert message.count("(pid ") == len(hosts)
            assert all(f"(pid {old.process.pid}" in message for old in hosts)
        assert schema_of(database) == before
        assert await hosts[-1].order("run") == "ok"
        await end(hosts.pop())
    assert [job.state for job in await client.list()] == ["done", "done"]
    assert version_of(database) == 2


async def test_a_host_on_another_machine_counts_until_its_lease_runs_out(postgres):
    restore(postgres, 1)
    sql(postgres, f"UPDATE yatta_job_hosts SET expires_at = {2**61}")
    with connect(postgres) as db:
        db.execute("SELECT * FROM yatta_job_format")  # the refusal does not wait for this lock
        with pytest.raises(DatabaseError, match=r"\(pid \d+ on far, with \d+ s of its lease left"):
            await JobQueue(postgres).list()
    sql(postgres, "UPDATE yatta_job_hosts SET expires_at = 0")
    assert len(await JobQueue(postgres).list()) == 8


async def test_a_host_that_cannot_be_seen_is_named_by_its_file(tmp_path, monkeypatch):
    restore(path := str(tmp_path / "jobs.db"), 1)
    jobs = JobQueue(path)
    leases, host = jobs._shared.thread.loop().store.open_leases(), "0" * 16
    leases.register(host, 60_000, {})
    monkeypatch.setattr("psutil.process_iter", lambda _: [])
    with pytest.raises(DatabaseError, match=rf"has locked '.*jobs\.db-yatta-hosts/{host}'"):
        await jobs.list()
    leases.unregister(host)


async def test_old_processes_are_refused_afterwards(database, client, spawn_old):
    orders = "enqueue", "enqueue through a connection"
    connected, late = await spawn_old(), await spawn_old()
    assert [await connected.order(each) for each in orders] == ["ok", "ok"]
    assert len(await client.list()) == 2
    for old in connected, late:
        for order in reversed(orders):
            assert "Upgrade Yatta" in await old.order(order)
    assert "Upgrade Yatta" in await late.order("host")
    await asyncio.gather(connected.stop(), late.stop())
    assert (version_of(database), count_jobs(database)) == (2, 2)


@pytest.mark.parametrize("is_new", [True, False], ids=["new", "format 1"])
@pytest.mark.parametrize("commits", [True, False], ids=["commit", "rollback"])
@pytest.mark.parametrize(
    ("isolation_level", "begin"),
    [("", None), ("", "INSERT INTO orders VALUES (1)"), (None, None), (None, "BEGIN")],
    ids=["implicit", "after a write", "autocommit", "explicit"],
)
def test_first_use_through_the_applications_sqlite_connection(
    tmp_path, is_new, commits, isolation_level, begin
):
    path, jobs_before = str(tmp_path / "app.db"), 0 if is_new else 8
    if not is_new:
        restore(path, 1)
    sql(path, "CREATE TABLE orders (id)")
    before, jobs = rows_of(path), JobQueue(path).blocking
    is_autocommit = (isolation_level, begin) == (None, None)
    with closing(sqlite3.connect(path, isolation_level=isolation_level)) as db:
        if begin:
            db.execute(begin)
        jobs.options(connection=db).enqueue(ECHO)
        assert db.in_transaction is not is_autocommit
        db.commit() if commits else db.rollback()
        if not (is_kept := commits or is_autocommit):
            assert {table: rows for table, rows in rows_of(path).items() if rows} == before
            assert sql(path, "SELECT * FROM orders") == []
        jobs.options(connection=db).enqueue(ECHO)
        db.commit()
    assert (version_of(path), len(jobs.list())) == (2, jobs_before + is_kept + 1)


def test_a_sqlite_connection_in_the_middle_of_a_query_cannot_migrate(tmp_path):
    restore(path := str(tmp_path / "app.db"), 1)
    before = schema_of(path)
    with connect(path) as db:
        jobs = JobQueue(path).blocking.options(connection=db)
        rows = db.execute("SELECT id FROM yatta_jobs")
        with pytest.raises(DatabaseError, match="yatta jobs migrate"):
            jobs.enqueue(ECHO)
        rows.close()
        db.commit()
        assert schema_of(path) == before
        jobs.enqueue(ECHO)


@pytest.mark.parametrize("is_new", [True, False], ids=["new", "format 1"])
def test_first_use_in_a_transaction_whose_snapshot_is_older(postgres, is_new):
    if not is_new:
        restore(postgres, 1)
    jobs = JobQueue(postgres).blocking
    with connect(postgres) as db:
        db.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        db.execute("SELECT 1")
        job = jobs.options(connection=db).enqueue(ECHO, 1)
        db.commit()
    assert jobs.get(job.id).args == [1]


async def test_a_backup_that_is_restored_under_a_queue_is_told_apart(database, client):
    await client.list()
    sql(database, "UPDATE yatta_job_format SET version = 1")
    with pytest.raises(DatabaseError, match=r"in format 1.*yatta jobs migrate"):
        await client.enqueue(ECHO)


async def test_a_role_that_may_not_alter_tables_leaves_it_to_the_command(server, spawn):
    def url_of(role):
        return server.url.replace("//yatta:", f"//{role}:")

    def access_to(table):
        grants = "SELECT array_agg(g::text ORDER BY g::text) FROM unnest(relacl) AS g"
        return sql(url, f"SELECT relowner, ({grants}) FROM pg_class WHERE relname = '{table}'")

    url = server.url
    for role in "owner", "app", '"Night Reports"':
        sql(url, f"CREATE ROLE {role} LOGIN PASSWORD '{server.password}'")
    sql(url, "GRANT CREATE ON SCHEMA public TO owner")
    restore(url_of("owner"), 1)
    sql(url, "DELETE FROM yatta_jobs WHERE state = 'running'")
    tables = "yatta_jobs, yatta_job_hosts, yatta_job_schedules"
    sql(url, f"GRANT SELECT, INSERT, UPDATE, DELETE ON {tables} TO app")
    sql(url, 'GRANT SELECT ON yatta_jobs, yatta_job_format TO app, "Night Reports", PUBLIC')
    jobs = JobQueue(url_of("app"))
    with pytest.raises(DatabaseError, match=r"schema public.*format 1 to 2.*`yatta jobs migrate`"):
        await jobs.enqueue(ECHO)

    said = subprocess.check_output(
        [sys.executable, "-m", "yatta", "jobs", "migrate"],
        env=os.environ | {"YATTA_MIGRATE_DATABASE": url},
        text=True,
    )
    place = "the schema public of PostgreSQL (127.0.0.1/postgres)"
    assert said == f"Migrated the jobs in {place} from format 1 to format 2.\n"
    for table in "hints", "limits", "events", "pauses":
        assert access_to(f"yatta_job_{table}") == access_to("yatta_jobs")
    host = await spawn(url_of("app"), cron="0 0 1 1 *")
    await jobs.wait((await jobs.options(unique="a").enqueue(ECHO)).id)
    await host.stop()
    assert "keep trying" not in host.log()
