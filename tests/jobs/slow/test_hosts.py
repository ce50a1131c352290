"""Hosts that are frozen, blocked, locked out or replaced."""

import asyncio
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil

import yatta
from jobs.slow.load import Load
from jobs.tools import ECHO, HOLD, connect, errors, is_postgres, sql, until, until_job
from support.door import is_running

LEASE_MS = 2_000


@contextmanager
def write_lock(database):
    """An application's transaction, which has enqueued nothing but keeps writers out of SQLite."""
    sql(database, "CREATE TABLE IF NOT EXISTS orders (id integer)")
    with connect(database) as db:
        db.execute("INSERT INTO orders VALUES (1)")
        yield db
        db.commit()


async def freeze(host, database):
    with write_lock(database):  # a host that froze with SQLite's lock would keep it
        host.signal(signal.SIGSTOP)
        await until(lambda: psutil.Process(host.process.pid).status() == psutil.STATUS_STOPPED)


async def test_a_frozen_host_loses_its_job_and_its_late_outcome(database, client, ledger, spawn):
    frozen = await spawn(database, lease_ms=LEASE_MS)
    job = await client.enqueue(yatta.ref("work", "hold_each"), ledger.path)
    await ledger.until("began")
    other = await spawn(database)
    await freeze(frozen, database)
    await ledger.until("began", 2)
    ledger.release(1)
    await ledger.until("ended")
    frozen.signal(signal.SIGCONT)
    await client.wait((await client.enqueue(ECHO)).id)  # only the thawed host has a free worker
    assert (await client.get(job.id)).state == "running"
    ledger.release(2)
    assert await client.wait(job.id) == 2
    assert errors(await client.get(job.id)) == ["HostLost", None]
    await other.stop()
    await frozen.stop()


async def test_hosts_that_freeze_at_any_moment_lose_nothing(database, client, ledger, spawn):
    """Perhaps in the middle of a commit, which in SQLite keeps every other writer waiting."""
    hosts = [await spawn(database, workers=2, lease_ms=1_000) for _ in range(2)]
    load = Load(client, ledger)
    for host in hosts * 2:
        await load.add(400)
        host.signal(signal.SIGSTOP)
        await asyncio.sleep(2)  # well past its lease
        host.signal(signal.SIGCONT)
    await load.check(database, may_overlap=True)


async def test_a_thawed_host_kills_the_work_that_it_has_lost(database, client, ledger, spawn):
    frozen = await spawn(database, lease_ms=LEASE_MS)
    job = await client.options(max_attempts=1).enqueue(HOLD, ledger.path, is_stubborn=True)
    began = await ledger.until("began")
    await spawn(database)
    await freeze(frozen, database)
    await until_job(client, job, lambda job: job.state == "failed")
    frozen.signal(signal.SIGCONT)
    await until(lambda: not is_running(began.pid))
    await frozen.logs("could not renew its lease")
    assert ledger.events() == [("began", 1)]


async def test_a_blocked_loop_keeps_its_job_and_claims_no_more(
    database, client, ledger, spawn, tmp_path
):
    blocked = await spawn(database, workers=2, lease_ms=LEASE_MS)
    job = await client.enqueue(HOLD, ledger.path)
    await ledger.until("began")
    assert await blocked.order(f"block {tmp_path}/unblock") == "blocked"
    await spawn(database, subsystems=["other"])  # it would take the job back, but runs nothing
    await asyncio.sleep(2 * LEASE_MS / 1000)  # what is tested is that this much time passes
    later = await client.enqueue(ECHO)
    await spawn(database)
    await client.wait(later.id)
    ledger.release()
    (tmp_path / "unblock").touch()
    assert await client.wait(job.id) == 1
    assert ledger.events() == [("began", 1), ("ended", 1)]


async def test_an_applications_long_transaction_costs_no_claims(database, client, ledger, spawn):
    host = await spawn(database, workers=2, lease_ms=LEASE_MS)
    hold = yatta.ref("work", "hold_each")
    running = await client.enqueue(hold, ledger.path)
    ending = await client.enqueue(HOLD, ledger.path)
    await ledger.until("began", 2)
    with write_lock(database) as db:
        inside = client.blocking.options(connection=db).enqueue(ECHO)
        await spawn(database, lease_ms=LEASE_MS)  # a host can even start
        ledger.release()
        await asyncio.sleep(2 * LEASE_MS / 1000)  # what is tested is that this much time passes
        assert await host.order("call") == "answered"
        expected = "done" if is_postgres(database) else "running"
        await until_job(client, ending, lambda job: job.state == expected)
    await client.wait(inside.id)
    ledger.release(1)
    assert [await client.wait(job.id) for job in (running, ending)] == [1, 1]
    assert len(ledger.entries("began")) == 2


async def test_a_host_stops_though_it_cannot_write(database, client, ledger, spawn):
    host = await spawn(database)
    job = await client.enqueue(HOLD, ledger.path)
    await until_job(client, job, lambda job: job.progress)
    with connect(database) as db:
        db.execute("UPDATE yatta_jobs SET priority = priority")
        await host.stop()
    assert "could not be written" in host.log()
    ledger.release()
    await spawn(database)
    assert await client.wait(job.id) == 2


def test_a_queue_that_is_in_use_survives_a_fork(database):
    program = """if True:
        import os, sys, warnings, yatta
        warnings.simplefilter("ignore", DeprecationWarning)  # of a fork among threads
        jobs, echo = yatta.jobs.JobQueue(sys.argv[1]), yatta.ref("work", "echo")
        for _ in range(3):
            jobs.blocking.enqueue(echo, "parent")
            if not os.fork():
                jobs.blocking.enqueue_many(echo, ["child"] * 2)
                sys.exit()
            jobs.blocking.enqueue(echo, "parent")
            assert os.wait()[1] == 0
        print(sorted(job.args[0] for job in jobs.blocking.list()))
    """
    command = [sys.executable, "-c", program, database]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.stdout, result.stderr) == (f"{['child'] * 6 + ['parent'] * 6}\n", "")


async def test_a_rolling_deploy_that_adds_a_handler(database, client, ledger, spawn):
    old = [await spawn(database, module="jobs.slow.old_handlers") for _ in range(2)]
    early = await client.options(priority=100, max_attempts=1).enqueue(ECHO, "new")
    load = Load(client, ledger)
    await load.add(100)
    for job_id in load.repeatable:
        await client.wait(job_id)
    assert await client.get(early.id) == early
    for host in old:
        await spawn(database)
        await load.add(200)
        await host.stop()
    assert await client.wait(early.id) == [["new"], {}]
    sql(database, f"DELETE FROM yatta_jobs WHERE id = {early.id}")
    await load.check(database)
    assert sql(database, "SELECT max(attempt) FROM yatta_jobs") == [(1,)]


async def test_hosts_that_start_together_make_the_tables_and_each_tick_once(
    database, client, spawn
):
    yearly = "0 0 1 1 *"
    *hosts, listed = await asyncio.gather(
        *(spawn(database, cron=yearly) for _ in range(4)), client.list()
    )
    await until(lambda: sql(database, "SELECT 1 FROM yatta_job_schedules"))
    assert (listed, sql(database, "SELECT version FROM yatta_job_format")) == ([], [(2,)])
    for host in hosts:
        await host.stop()
    sql(database, "UPDATE yatta_job_schedules SET settled_until = 0")
    hosts = await asyncio.gather(*(spawn(database, cron=yearly) for _ in range(4)))
    [job] = await until(client.list)
    await client.wait(job.id)
    for host in hosts:
        await host.stop()
    assert len(await client.list()) == 1


async def test_a_job_that_cannot_be_deleted_holds_up_no_takeover(host, client, database, caplog):
    old, lost = await client.enqueue_many(ECHO, [1, 2])
    await client.cancel(old.id)
    sql(database, "CREATE TABLE orders (job bigint REFERENCES yatta_jobs (id))")
    sql(database, f"INSERT INTO orders VALUES ({old.id})")
    sql(database, f"UPDATE yatta_jobs SET ended_at = 0 WHERE id = {old.id}")
    held = "state = 'running', host = '0123456789abcdef'"
    sql(database, f"UPDATE yatta_jobs SET {held} WHERE id = {lost.id}")
    await host(keep_ms=10_000)
    assert await client.wait(lost.id, timeout_ms=10_000) == [[2], {}]
    [message] = [each.getMessage() for each in caplog.records if each.levelname == "ERROR"]
    assert "Old jobs cannot be deleted" in message
    assert "foreign key" in message.lower()
