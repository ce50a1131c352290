"""Each test that asks for `database` runs on both stores."""

import os
import secrets
from contextlib import AsyncExitStack

import pytest

from jobs.postgres import VARIABLE
from jobs.tools import WORK, Ledger, sql
from yatta.jobs import JobQueue, _thread

NO_SERVER = f"{VARIABLE} names no PostgreSQL server; tests/jobs/postgres.py starts one"
needs_server = pytest.mark.skipif(not os.environ.get(VARIABLE), reason=NO_SERVER)


def close_connections():
    """A queue keeps its connection for ten idle seconds, and pytest keeps a fixture's queue."""
    for thread in list(_thread._threads):
        thread.close()


@pytest.fixture(autouse=True)
def close_idle_connections(leak_check):
    yield
    close_connections()


@pytest.fixture
def postgres():
    """The URL of an empty schema."""
    if not (url := os.environ.get(VARIABLE)):
        pytest.skip(NO_SERVER)
    schema = f"test_{secrets.token_hex(8)}"
    sql(url, f"CREATE SCHEMA {schema}")
    yield f"{url}{'&' if '?' in url else '?'}options=-csearch_path%3D{schema}"
    close_connections()  # a queue may still be watching for a caller's commit
    sql(url, f"DROP SCHEMA {schema} CASCADE")


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=needs_server)])
def database(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "jobs.db")
    return request.getfixturevalue("postgres")


@pytest.fixture
def client(database):
    """A queue that runs nothing, as another process would have."""
    return JobQueue(database)


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger")


@pytest.fixture
async def host(database, start):
    """Enters a queue, with a runtime that has "work" on one worker unless it is given another."""
    async with AsyncExitStack() as stack:

        async def host(runtime=None, **options):
            runtime = runtime or await start(WORK, drain_timeout_ms=0)
            return await stack.enter_async_context(JobQueue(database, runtime=runtime, **options))

        yield host
