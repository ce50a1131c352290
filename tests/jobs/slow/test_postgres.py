"""PostgreSQL that restarts, is cut off, falls silent, or stands behind a pooler."""

import asyncio
import signal
from contextlib import contextmanager

import pytest

from jobs.fixtures.tables import tables_of
from jobs.postgres import find_program, free_port
from jobs.slow.load import Load
from jobs.slow.proxy import Link, Proxy
from jobs.tools import ECHO, HOLD, connect, errors, sql, until, until_job
from support.door import is_running
from yatta.db import DatabaseError
from yatta.jobs import JobCancelledError, JobQueue

CONNECTION = "yatta.jobs._stores.postgres_connection"
IMPATIENT = [(CONNECTION, "MAX_SILENCE_S", 2), (CONNECTION, "_LISTEN_CHECK_S", 0.5)]


@pytest.fixture
def database(server):
    return server.url


@pytest.fixture
async def proxy(server):
    async with Proxy(server) as proxy:
        yield proxy


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGQUIT], ids=["shutdown", "crash"])
async def test_an_outcome_is_kept_while_the_server_is_down(server, client, ledger, spawn, how):
    hosts = [await spawn(server.url, lease_ms=120_000) for _ in range(2)]
    job = await client.options(max_attempts=1).enqueue(HOLD, ledger.path)
    waiting = asyncio.create_task(client.wait(job.id))
    await ledger.until("began")
    await client.get(job.id)
    server.stop(how)
    with pytest.raises(DatabaseError, match="Cannot use the jobs in PostgreSQL") as caught:
        await client.enqueue(ECHO)
    ledger.release()
    for host in hosts:
        assert await host.order("call") == "answered"
        await host.logs("will keep trying")
    server.start()
    assert await waiting == 1
    await client.wait((await client.enqueue(ECHO)).id)
    assert server.password not in str(caught.value) + hosts[0].log() + hosts[1].log()


async def test_a_host_that_freezes_in_a_transaction_frees_its_rows(proxy, client, spawn):
    frozen = await spawn(proxy.url)
    proxy.on_sending = b"SKIP LOCKED", lambda link: frozen.signal(signal.SIGSTOP)
    job = await client.options(max_attempts=1).enqueue(ECHO)
    await until(lambda: proxy.on_sending is None)
    await spawn(proxy.server.url)
    await client.wait(job.id)


async def test_restarts_under_load(server, client, ledger, spawn):
    load = Load(client, ledger)
    for _ in range(2):
        await spawn(server.url, workers=2, lease_ms=120_000)
    for how in signal.SIGINT, signal.SIGQUIT, signal.SIGQUIT:
        await load.add(300)
        server.stop(how)
        server.start()
    assert await load.check(server.url) == 0


async def test_cut_connections_under_load(server, proxy, client, ledger, spawn):
    load = Load(client, ledger)
    for _ in range(2):
        await spawn(proxy.url, workers=2)
    for _ in range(10):
        await load.add(100)
        proxy.cut()
    assert await load.check(server.url) == 0


@pytest.mark.parametrize("state", ["running", "done"])
async def test_a_commit_whose_answer_is_lost(proxy, client, ledger, spawn, state):
    await spawn(proxy.url)
    ledger.release()
    proxy.on_sending = f"state = '{state}', host =".encode(), Link.lose_next_commits_answer
    job = await client.options(max_attempts=1).enqueue(HOLD, ledger.path)
    assert await client.wait(job.id) == 1
    await client.wait((await client.enqueue(ECHO)).id)
    assert (proxy.on_sending, ledger.events()) == (None, [("began", 1), ("ended", 1)])


@pytest.mark.parametrize("is_blocked", [False, True])
async def test_a_host_that_is_cut_off_stops_its_work_before_another_begins_it(
    server, proxy, client, ledger, spawn, tmp_path, is_blocked
):
    cut_off = await spawn(proxy.url, lease_ms=3_000)
    job = await client.enqueue(HOLD, ledger.path, is_stubborn=True)
    first = await ledger.until("began")
    other = await spawn(server.url)
    if is_blocked:
        await cut_off.order(f"block {tmp_path}/unblock")
    proxy.is_refusing = True
    proxy.cut()
    await until_job(client, job, lambda job: errors(job)[0] == "HostLost")
    assert not is_running(first.pid)
    ledger.release()
    assert await client.wait(job.id) == 2
    await other.stop()
    proxy.is_refusing = False
    (tmp_path / "unblock").touch()
    await client.wait((await client.enqueue(ECHO)).id)


async def test_a_dead_listener_stalls_nothing_and_is_replaced(proxy, client, ledger, spawn):
    for constants in [], IMPATIENT:
        host = await spawn(proxy.url, constants=constants)
        [listener] = await until(proxy.listeners)
        listener.is_silent = True
        await client.wait((await client.enqueue(ECHO)).id)
        job = await client.enqueue(HOLD, ledger.path)
        await until_job(client, job, lambda job: job.progress)
        await client.cancel(job.id)
        await until_job(client, job, lambda job: job.attempts[0].ended_at)
        if constants:
            await until(proxy.listeners)
        await host.stop()


async def test_connections_that_fall_silent_are_replaced_in_time(proxy, client, ledger, spawn):
    await spawn(proxy.url, workers=2, constants=IMPATIENT, lease_ms=10_000)
    job = await client.enqueue(HOLD, ledger.path)
    await ledger.until("began")
    renewals = "SELECT id, expires_at FROM yatta_job_hosts"
    for link in proxy.links:
        link.is_silent = True
    await client.wait((await client.enqueue(ECHO)).id)
    direct = proxy.server.url
    [(host, expires_at)] = sql(direct, renewals)
    await until(lambda: sql(direct, renewals) != [(host, expires_at)])
    ledger.release()
    assert await client.wait(job.id) == 1
    assert [row[0] for row in sql(direct, renewals)] == [host]


@contextmanager
def pgbouncer(server):
    if not find_program("pgbouncer"):
        pytest.skip("PgBouncer is not installed")
    port = free_port()
    (server.folder / "users").write_text(f'"yatta" "{server.password}"\n')
    (server.folder / "pgbouncer.ini").write_text(
        f"[databases]\npostgres = host=127.0.0.1 port={server.port}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = scram-sha-256\nauth_file = users\n"
        "pool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n"
    )
    with server.spawn("pgbouncer", "pgbouncer.ini") as process:
        try:
            server.await_ready(process, port)
            yield server.url_at(port)
        finally:
            process.kill()


async def test_pgbouncer_in_transaction_mode(server, ledger, spawn):
    with pgbouncer(server) as url:
        client = JobQueue(url)
        load = Load(client, ledger)
        hosts = await asyncio.gather(*(spawn(url, workers=2) for _ in range(3)))
        await load.add(500)
        await hosts[0].kill()
        await load.add(500)
        await load.check(url)
        with connect(url) as db:
            job = client.blocking.options(connection=db).enqueue(HOLD, ledger.path)
            db.commit()
        await until_job(client, job, lambda job: job.progress)
        await client.cancel(job.id)
        with pytest.raises(JobCancelledError):
            await client.wait(job.id)
        await until_job(client, job, lambda job: job.attempts[0].ended_at)
        # The pooler's other clients inherit nothing.
        left = (
            "SELECT (SELECT count(*) FROM pg_listening_channels()), current_setting('enable_sort'),"
            " (SELECT count(*) FROM pg_prepared_statements)"
        )
        assert {sql(url, left)[0] for _ in range(12)} == {(0, "on", 0)}


async def test_once_the_tables_exist_a_role_needs_only_their_rows(server, client, spawn):
    sql(server.url, f"CREATE ROLE app LOGIN PASSWORD '{server.password}'")
    sql(server.url, "REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    url = server.url.replace("//yatta:", "//app:")
    with pytest.raises(DatabaseError, match=r"denied for schema public.*yatta jobs migrate"):
        await JobQueue(url).list()
    await client.list()
    sql(server.url, "GRANT SELECT ON yatta_job_format TO app")
    tables = ", ".join(set(tables_of(server.url)) - {"yatta_job_format"})
    sql(server.url, f"GRANT SELECT, INSERT, UPDATE, DELETE ON {tables} TO app")
    host, jobs = await spawn(url, cron="0 0 1 1 *"), JobQueue(url)
    assert await jobs.wait((await jobs.enqueue(ECHO, 1)).id) == [[1], {}]
    await host.stop()
    assert "keep trying" not in host.log()


async def test_a_wrong_password_database_or_encoding(server):
    sql(server.url, "CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0", autocommit=True)
    for url, message in (
        (server.url.replace(server.password, "s3cret"), "authentication failed"),
        (f"{server.url}x", "does not exist"),
        (server.url.removesuffix("postgres") + "latin", "encoding is UTF8"),
    ):
        with pytest.raises(DatabaseError, match=message) as caught:
            await JobQueue(url).enqueue(ECHO)
        assert "s3cret" not in str(caught.value)
        assert server.password not in str(caught.value)


@pytest.mark.parametrize("database", ["postgres"], indirect=True)
async def test_a_transaction_that_refers_to_jobs_holds_none_up(host, client, database, ledger):
    running, waiting = await client.enqueue(HOLD, ledger.path), await client.enqueue(ECHO)
    sql(database, "CREATE TABLE orders (job bigint REFERENCES yatta_jobs (id))")
    await host()
    await ledger.until("began")
    with connect(database) as db:
        db.execute(f"INSERT INTO orders VALUES ({running.id}), ({waiting.id})")
        ledger.release()
        for job in running, waiting:
            await client.wait(job.id, timeout_ms=10_000)
