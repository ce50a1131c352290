"""What a queue offers to a framework: reserved ids, a scratch store, and where it is kept."""

import os
import secrets

import pytest

from jobs.postgres import VARIABLE
from jobs.tools import ECHO, WORK, connect, sql
from yatta.jobs import JobNotFoundError, JobQueue
from yatta.jobs._control import JobOptions, queue_control_of


def reserve(jobs, value):
    return queue_control_of(jobs).reserve(JobOptions().new_job(ECHO, [value], {}))


def can_enqueue_through(jobs, connection):
    return queue_control_of(jobs).can_enqueue_through(connection)


async def test_a_reserved_job_is_stored_later_under_its_id_and_runs(client, host):
    (first, store_first), (second, store_second) = reserve(client, 1), reserve(client, 2)
    assert (first.state, first.args) == ("waiting", [1])
    with pytest.raises(JobNotFoundError):
        await client.get(first.id)
    assert await client.list() == []
    jobs = await host()
    later = await jobs.enqueue(ECHO, 3)
    assert await jobs.wait(later.id) == [[3], {}]
    store_second()
    store_first()
    assert [await jobs.wait(each.id) for each in (first, second)] == [[[1], {}], [[2], {}]]
    assert int(first.id) < int(second.id) < int(later.id)


def test_ids_stay_apart_though_the_clock_stands_still(tmp_path):
    jobs = JobQueue(tmp_path / "jobs.db")
    with queue_control_of(jobs).scratch(clock=lambda: 1_000):
        made = [reserve(jobs, 1)[0], jobs.blocking.enqueue(ECHO), reserve(jobs, 2)[0]]
        assert [each.id for each in made] == ["1000", "1001", "1002"]


def test_a_scratch_store_is_empty_outlasts_its_thread_and_ends_with_its_block(client):
    real, control = client.blocking.enqueue(ECHO), queue_control_of(client)
    with control.scratch():
        job = client.blocking.enqueue(ECHO)
        control.thread.close()
        with control.scratch():
            assert client.blocking.list() == []
        assert client.blocking.list() == [job]
    assert client.blocking.list() == [real]


async def test_a_scratch_store_runs_jobs_and_makes_no_file(start, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jobs = JobQueue("jobs.db", runtime=await start(WORK))
    with queue_control_of(jobs).scratch():
        async with jobs:
            assert await jobs.wait((await jobs.enqueue(ECHO, 1)).id) == [[1], {}]
            with pytest.raises(RuntimeError, match="running"), queue_control_of(jobs).scratch():
                pass
            assert list(tmp_path.iterdir()) == []


def test_a_file_is_recognised_through_a_link(tmp_path):
    (tmp_path / "link.db").symlink_to("jobs.db")
    jobs = JobQueue(tmp_path / "link.db")
    assert queue_control_of(jobs).is_in_file(str(tmp_path / "jobs.db"))
    for name, expected in ("jobs.db", True), ("other.db", False):
        with connect(str(tmp_path / name)) as connection:
            assert can_enqueue_through(jobs, connection) is expected


def test_a_connection_of_another_kind_does_not_reach_the_queue(client):
    with connect(":memory:") as connection:
        assert not can_enqueue_through(client, connection)
    assert not can_enqueue_through(client, object())


def test_asking_does_not_harm_a_transaction_that_cannot_enqueue(postgres):
    jobs, role = JobQueue(postgres), f"reader_{secrets.token_hex(8)}"
    [(schema,)] = sql(postgres, "SELECT current_schema")
    for setup in (
        "SET LOCAL search_path = ''",
        "SET TRANSACTION READ ONLY",
        f"CREATE ROLE {role}; GRANT USAGE ON SCHEMA {schema} TO {role}; SET LOCAL ROLE {role}",
        "CREATE TEMPORARY TABLE yatta_job_format (); CREATE TEMPORARY TABLE yatta_jobs ()",
    ):
        with connect(postgres) as connection:
            assert can_enqueue_through(jobs, connection)
            connection.execute(setup)
            assert not can_enqueue_through(jobs, connection)
            connection.execute("SELECT 1")


def test_a_queue_whose_tables_were_made_anew_is_still_recognised(postgres):
    jobs = JobQueue(postgres)
    [(schema,)] = sql(postgres, "SELECT current_schema")
    for _ in range(2):
        jobs.blocking.list()
        with connect(postgres) as connection:
            assert can_enqueue_through(jobs, connection)
        sql(os.environ[VARIABLE], f"DROP SCHEMA {schema} CASCADE; CREATE SCHEMA {schema}")
