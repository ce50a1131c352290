"""Enqueuing in the transactions of the libraries that applications use, and their addresses."""

import inspect
from contextlib import AsyncExitStack, closing
from datetime import UTC, datetime
from urllib.parse import parse_qs, urlsplit

import asyncpg
import psycopg2
import psycopg2.extras
import pytest
import sqlalchemy
from sqlalchemy import event, orm
from sqlalchemy.ext import asyncio as aio

import yatta
from jobs.tools import ECHO, is_postgres, sql
from yatta.jobs import JobQueue
from yatta.jobs._stores.postgres_connection import PostgresServer

SAME = yatta.ref("work", "same")
ODD = "é%s :name $1 \\ '\0"


async def settled(outcome):
    return await outcome if inspect.isawaitable(outcome) else outcome


async def check_rollback_and_commit(jobs, database, connection, execute, commit, rollback):
    sql(database, "CREATE TABLE orders (id integer)")
    view, now = jobs.options(connection=connection, group=ODD[:-1]), datetime.now(UTC)
    for end in rollback, commit:
        await settled(execute("INSERT INTO orders VALUES (1)"))
        made = await view.enqueue_many(SAME, [ODD, now])
        unique = view.options(unique="k", on_duplicate="replace", expires_ms=60_000)
        await unique.enqueue(SAME, "old")
        made.append(await unique.enqueue(SAME, ODD))
        assert (await unique.options(on_duplicate="follow").enqueue(SAME, 0)).duplicate
        assert await jobs.list() == []
        await settled(end())
    assert [await jobs.wait(each.id) for each in made] == [ODD, now, ODD]
    assert (len(await jobs.list()), sql(database, "SELECT * FROM orders")) == (3, [(1,)])


def schema_of(url):
    return parse_qs(urlsplit(url).query)["options"][0].partition("=")[2]


def engine_for(database, driver):
    create = aio.create_async_engine if driver.startswith("a") else sqlalchemy.create_engine
    if not is_postgres(database):
        return create(f"sqlite+{driver}:///{database}")
    url = sqlalchemy.make_url(database).difference_update_query(["options"])
    engine = create(url.set(drivername=f"postgresql+{driver.removeprefix('async ')}"))

    @event.listens_for(getattr(engine, "sync_engine", engine), "connect")
    def use_schema(connection, _):
        with closing(connection.cursor()) as cursor:
            cursor.execute(f"SET search_path = {schema_of(database)}")
        connection.commit()

    return engine


@pytest.fixture(
    params=["pysqlite", "aiosqlite", "psycopg", "async psycopg", "psycopg2", "asyncpg", "pg8000"]
)
def driver(request):
    return request.param


@pytest.fixture
def database(request, tmp_path):
    if "driver" in request.fixturenames and "sqlite" in request.getfixturevalue("driver"):
        return str(tmp_path / "jobs.db")
    return request.getfixturevalue("postgres")


@pytest.mark.parametrize("kind", ["connection", "session", "scoped"])
async def test_sqlalchemy(host, database, driver, kind):
    jobs, engine = await host(), engine_for(database, driver)
    if isinstance(engine, aio.AsyncEngine):
        sessions = aio.async_sessionmaker(engine)
        scoped = aio.async_scoped_session(sessions, lambda: 1)
    else:
        sessions = orm.sessionmaker(engine)
        scoped = orm.scoped_session(sessions)
    own = await settled(
        {"connection": engine.connect, "session": sessions}.get(kind, lambda: scoped)()
    )
    try:
        await check_rollback_and_commit(
            jobs,
            database,
            own,
            lambda text: own.execute(sqlalchemy.text(text)),
            own.commit,
            own.rollback,
        )
        # The job is the transaction's only write, and its first.
        made = await jobs.options(connection=own).enqueue(SAME, 5)
        await settled(own.commit())
        assert await jobs.wait(made.id) == 5
        if isinstance(engine, aio.AsyncEngine):
            with pytest.raises(TypeError, match="async connection needs `await"):
                jobs.blocking.options(connection=own).enqueue(SAME, 6)
        else:
            jobs.blocking.options(connection=own).enqueue(SAME, 6)
            own.rollback()
            assert len(await jobs.list()) == 4
    finally:
        await settled(own.close())
        await settled(engine.dispose())


@pytest.mark.parametrize("is_pooled", [False, True])
async def test_asyncpg(host, database, is_pooled):
    jobs, settings = await host(), {"server_settings": {"search_path": schema_of(database)}}
    async with AsyncExitStack() as stack:
        url = database.partition("?")[0]
        if is_pooled:
            pool = asyncpg.create_pool(url, min_size=1, max_size=1, **settings)
            own = await stack.enter_async_context((await stack.enter_async_context(pool)).acquire())
        else:
            stack.push_async_callback((own := await asyncpg.connect(url, **settings)).close)
        await own.set_type_codec("json", encoder=repr, decoder=repr, schema="pg_catalog")
        await check_rollback_and_commit(
            jobs, database, own, lambda text: own.execute(f"BEGIN; {text}"),
            lambda: own.execute("COMMIT"), lambda: own.execute("ROLLBACK"),
        )  # fmt: skip
        key = await own.fetchval("SELECT gen_random_uuid()")
        assert await jobs.wait((await jobs.enqueue(SAME, key)).id) == key


async def test_psycopg2(host, database):
    factory = psycopg2.extras.RealDictCursor
    with closing(psycopg2.connect(database, cursor_factory=factory)) as own:
        execute = own.cursor().execute
        await check_rollback_and_commit(
            await host(), database, own, execute, own.commit, own.rollback
        )


async def test_a_session_on_another_database_is_refused(database, tmp_path):
    engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/other.db")
    with orm.Session(engine) as session:
        for place in database, tmp_path / "jobs.db":
            with pytest.raises(ValueError, match="but the queue is in"):
                JobQueue(place).blocking.options(connection=session).enqueue(ECHO)
    with pytest.raises(TypeError, match="Session or Connection, not a Engine"):
        JobQueue(database).options(connection=engine)
    engine.dispose()


async def test_an_address_may_name_a_driver(database, tmp_path, monkeypatch):
    url = database.replace("postgresql:", "postgresql+asyncpg:") + "&ssl=prefer&pgbouncer=true"
    monkeypatch.chdir(tmp_path)
    for written, plain in [
        (url, database),
        ("sqlite+aiosqlite:///a.db?check_same_thread=false", "a.db"),
        (f"sqlite:///{tmp_path}/b.db", "b.db"),
    ]:
        made = await JobQueue(written).enqueue(ECHO)
        assert await JobQueue(plain).get(made.id) == made


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("ssl=true", {"sslmode": "require"}),
        ("ssl=verify-full&connection_limit=1", {"sslmode": "verify-full"}),
        ("schema=shop&options=-cjit%3Doff", {"options": "-csearch_path=shop -cjit=off"}),
        ("host=a:1&host=b:2", {"host": "a,b", "port": "1,2"}),
    ],
)
def test_parameters_are_honoured(query, expected):
    assert PostgresServer(f"postgres:///shop?{query}")._settings.items() >= expected.items()


def test_a_parameter_that_cannot_be_honoured_is_named_unless_it_may_be_a_password():
    with pytest.raises(ValueError, match="'sslaccept'"):
        PostgresServer("postgresql://u:hunter2@db/shop?sslaccept=strict")
    with pytest.raises(ValueError, match="a parameter that") as raised:
        PostgresServer("postgresql:///shop?password=hun&ter=2")
    assert "'ter'" not in str(raised.value)
    for url, problem in ("sqlite:///a.db?mode=ro", "'mode'"), ("sqlite://", "in memory"):
        with pytest.raises(ValueError, match=problem):
            JobQueue(url)
