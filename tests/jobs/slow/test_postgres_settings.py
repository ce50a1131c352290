"""PostgreSQL as applications set it up: schemas, encodings, adapters, standbys and commits."""

import asyncio
import secrets
from contextlib import closing
from urllib.parse import quote

import pytest

import yatta
from jobs.fixtures.tables import restore, version_of
from jobs.postgres import Server
from jobs.slow.proxy import Proxy
from jobs.tools import ECHO, HOLD, connect, sql, until
from yatta.db import DatabaseError
from yatta.jobs import JobQueue

STORE = "yatta.jobs._stores.postgres"
SAME = yatta.ref("work", "same")
OTHER_SESSIONS = "FROM pg_stat_activity WHERE application_name = 'yatta'"


@pytest.fixture
def database(server):
    return server.url


def with_settings(url, **settings):
    options = " ".join(f"-c{name}={value}" for name, value in settings.items())
    return f"{url}?options={quote(options)}"


def set_read_only(url, is_read_only):
    """For sessions that begin from now on. One that began so stays so, as on a standby."""
    writable = with_settings(url, default_transaction_read_only="off")
    sql(writable, f"ALTER DATABASE postgres SET default_transaction_read_only = {is_read_only}")


async def test_a_host_runs_jobs_again_once_its_database_takes_writes(database, host):
    jobs = await host()
    set_read_only(database, True)
    sql(database, f"SELECT pg_terminate_backend(pid, 60000) {OTHER_SESSIONS}")
    with pytest.raises(DatabaseError, match="read-only"):
        await jobs.enqueue(ECHO)
    assert await jobs.list() == []
    set_read_only(database, False)
    client = JobQueue(database)
    assert await client.wait((await client.enqueue(SAME, 7)).id) == 7


async def test_a_queue_that_only_reads_leaves_a_standby_that_has_fallen_behind(server, monkeypatch):
    monkeypatch.setattr(f"{STORE}._READ_ONLY_S", 0)
    await JobQueue(server.url).list()
    set_read_only(server.url, True)
    with Server(server.password) as primary:
        job = await JobQueue(primary.url).enqueue(ECHO)
        async with Proxy(server) as address:
            jobs = JobQueue(address.url)
            assert await jobs.list() == []
            address.server = primary  # for new connections
            assert await jobs.list() == [job]


async def test_of_several_servers_the_one_that_takes_writes_is_used(server):
    set_read_only(server.url, True)
    with Server(server.password) as primary:
        both = server.url.replace(f":{server.port}/", f":{server.port},127.0.0.1:{primary.port}/")
        job = await JobQueue(both).enqueue(ECHO)
        assert await JobQueue(primary.url).list() == [job]


async def test_an_enqueue_keeps_its_place_behind_a_slow_commit_that_notifies(server, client):
    """Such commits take one lock in turn, and to give up on it is to go to the back of the line."""
    database = server.url
    await client.list()
    sql(database, "ALTER SYSTEM SET synchronous_standby_names = 'absent'", autocommit=True)
    server.stop()
    server.start()
    sql(database, "CHECKPOINT")  # the process that does this is the one that applies that setting
    # This commit has the lock while it waits for that standby.
    stuck = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
    order = "CREATE TABLE orders (); NOTIFY orders"
    slow = asyncio.create_task(asyncio.to_thread(sql, database, order))
    await until(lambda: sql(database, f"SELECT 1 {stuck}"))
    jobs = JobQueue(with_settings(database, synchronous_commit="local", lock_timeout="1ms"))
    enqueuing = asyncio.create_task(jobs.enqueue(ECHO))
    # Longer than the store waits for any other lock.
    waiting = "wait_event = 'object' AND clock_timestamp() > query_start + interval '1.5 s'"
    await until(lambda: sql(database, f"SELECT 1 {OTHER_SESSIONS} AND {waiting}"))
    sql(database, f"SELECT pg_cancel_backend(pid) {stuck}")
    await slow
    assert await client.list() == [await enqueuing]


@pytest.mark.parametrize("is_prepared", [False, True], ids=["commit", "two phases"])
async def test_a_host_hears_of_a_callers_commit_without_polling(
    database, client, host, monkeypatch, ledger, is_prepared
):
    monkeypatch.setattr(f"{STORE}._POLL_S", 3600)
    monkeypatch.setattr(f"{STORE}._WATCH_S", 3600)
    monkeypatch.setattr("yatta.jobs._upkeep.Upkeep.due_at", lambda _: float("inf"))
    monkeypatch.setattr(f"{STORE}_connection._LISTEN_CHECK_S", 3600)
    await host()
    await until(lambda: sql(database, f"SELECT 1 {OTHER_SESSIONS} AND query LIKE 'LISTEN%'"))
    await client.wait((await client.enqueue(ECHO)).id)
    with connect(database) as db:
        if is_prepared:
            db.tpc_begin(secrets.token_hex(8))
        await client.options(connection=db).enqueue(HOLD, ledger.path)
        if is_prepared:
            db.tpc_prepare()
        assert len(await client.list()) == 1
        db.tpc_commit() if is_prepared else db.commit()
    await ledger.until("began")


def test_the_tables_go_in_the_first_schema_of_the_search_path(database):
    public = JobQueue(database).blocking
    first = public.enqueue(ECHO)
    sql(database, 'CREATE SCHEMA "Staging: 5%"')
    url = with_settings(database, search_path=r'"Staging:\ 5%",public')
    staging = JobQueue(url).blocking
    assert staging.list() == []
    with connect(url) as db:
        second = staging.options(connection=db).enqueue(ECHO, 2)
        with pytest.raises(ValueError, match="search_path"):
            public.options(connection=db).enqueue(ECHO)
        db.commit()
    assert (public.list(), staging.list()) == ([first], [second])


def test_a_queue_of_format_1_later_on_the_search_path_is_not_hidden(database):
    """The release would have used it."""
    restore(database, 1)
    sql(database, "CREATE SCHEMA staging")
    with pytest.raises(DatabaseError, match="schema public has a queue in format 1"):
        JobQueue(with_settings(database, search_path="staging,public")).blocking.list()
    assert version_of(database) == 1


def test_a_schema_named_after_the_user_does_not_hide_a_queue_on_the_default_path(database):
    restore(database, 1)
    sql(database, "CREATE SCHEMA yatta")
    for _ in "migrating", "migrated":
        assert len(JobQueue(database).blocking.list()) == 8
    assert sql(database, "SELECT 1 FROM pg_tables WHERE schemaname = 'yatta'") == []


@pytest.mark.parametrize("kind", ["strings as text", "SQL_ASCII", "LATIN1 client"])
async def test_a_connections_adapters_and_encoding_make_no_difference(database, start, kind):
    import psycopg
    from psycopg.types.string import StrDumper

    if kind == "SQL_ASCII":
        sql(database, "CREATE DATABASE a ENCODING 'SQL_ASCII' TEMPLATE template0", autocommit=True)
        database = database.removesuffix("postgres") + "a"
    jobs = JobQueue(database, runtime=await start(yatta.define_subsystem("é🙂", "jobs.handlers")))
    same = yatta.ref("é🙂", "same")
    encoding = {"client_encoding": "latin1"} if kind == "LATIN1 client" else {}
    with closing(psycopg.connect(database, **encoding)) as db:
        if kind == "strings as text":
            db.adapters.register_dumper(str, StrDumper)
        joined = jobs.options(connection=db)
        plain = await joined.enqueue(same, "é🙂\0")
        unique = joined.options(unique="é")
        made = [
            await unique.enqueue(same, "first"),
            await unique.enqueue(same, "ignored"),
            await unique.options(on_duplicate="replace").enqueue(same, "ü🙂"),
        ]
        db.commit()
    assert [(job.id, job.graph_id) for job in made] == [(made[0].id, "é🙂")] * 3
    async with jobs:
        assert [await jobs.wait(job.id) for job in (plain, made[0])] == ["é🙂\0", "ü🙂"]


async def test_no_message_gives_away_a_password_by_hiding_it(server, monkeypatch):
    """It may be the user's name, from the URL or the environment, or any word of the message."""
    monkeypatch.setenv("PGUSER", "nobody")
    for user in "nobody", "":
        messages = set()
        for password in "s3cret", "nobody", "n", "authentication", "postgres", "127":
            url = server.url.replace(f"yatta:{server.password}", f"{user}:{password}")
            with pytest.raises(DatabaseError, match='failed for user "nobody"') as caught:
                await JobQueue(url).list()
            messages.add(str(caught.value))
        [message] = messages
        assert "s3cret" not in message
