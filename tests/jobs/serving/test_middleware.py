"""`RuntimeMiddleware(jobs=...)`, with the test playing the server."""

import asyncio
import subprocess
import sys
from contextlib import asynccontextmanager

import httpx
import pytest
from starlette.applications import Starlette

import yatta
from jobs.tools import ECHO, WORK, errors
from yatta.asgi import RuntimeMiddleware
from yatta.asgi._service import STATE_KEY, Service
from yatta.jobs import JobQueue
from yatta.jobs._control import queue_control_of

HOLD = yatta.ref("work", "hold")


@pytest.fixture
def database(tmp_path):
    return str(tmp_path / "jobs.db")


def one_worker(**options):
    return yatta.create_runtime(subsystems=[WORK], cpu_workers=1, io_workers=0, **options)


async def no_lifespan(scope, receive, send):
    pass


def with_jobs(database, app=no_lifespan, **options):
    runtime = one_worker(**options)
    return RuntimeMiddleware(app, runtime=runtime, jobs=JobQueue(database, runtime=runtime))


@asynccontextmanager
async def lifespan(app, service=None):
    """Yields a list of what the app has said, once it has answered the start-up."""
    to_app, from_app = asyncio.Queue(), asyncio.Queue()
    scope = {"type": "lifespan", "state": {STATE_KEY: service}}
    running = asyncio.create_task(app(scope, to_app.get, from_app.put))
    to_app.put_nowait({"type": "lifespan.startup"})
    said = [await from_app.get()]
    try:
        yield said
    finally:
        to_app.put_nowait({"type": "lifespan.shutdown"})
        await asyncio.gather(running, return_exceptions=True)
        said += [from_app.get_nowait() for _ in range(from_app.qsize())]


async def test_a_running_job_finishes_in_the_drain_and_no_other_begins(database, client, ledger):
    late = []

    async def app(scope, receive, send):
        await send({"type": f"{(await receive())['type']}.complete"})
        await receive()
        late.append(await client.enqueue(ECHO))
        ledger.release()
        await client.wait(held.id)
        await send({"type": "lifespan.shutdown.complete"})

    held, service = await client.enqueue(HOLD, ledger.path), Service()
    async with lifespan(with_jobs(database, app), service) as said:
        await ledger.until("began")
        assert len(service.queues) == 1
    assert said[-1] == {"type": "lifespan.shutdown.complete"}
    assert (await client.get(held.id)).state == "done"
    assert (await client.get(late[0].id)).attempts == ()


@pytest.mark.parametrize(("max_attempts", "state"), [(2, "waiting"), (1, "failed")])
async def test_a_job_that_the_drain_cuts_short_is_written_before_the_end(
    database, client, ledger, max_attempts, state
):
    job = await client.options(max_attempts=max_attempts).enqueue(HOLD, ledger.path)
    async with lifespan(with_jobs(database, drain_timeout_ms=0)):
        await ledger.until("began")
    job = await client.get(job.id)
    assert (job.state, errors(job)) == (state, ["RuntimeClosedError"] * (state == "failed"))


async def test_an_app_that_fails_to_start_claims_nothing(database, client):
    async def app(scope, receive, send):
        await receive()
        await runtime.run(abs, 1)
        raise KeyError("no settings")

    job, runtime = await client.enqueue(ECHO), one_worker()
    jobs, service = JobQueue(database, runtime=runtime), Service()
    async with lifespan(RuntimeMiddleware(app, runtime=runtime, jobs=jobs), service) as said:
        assert "no settings" in said[0]["message"]
    assert ((await client.get(job.id)).attempts, service.queues) == ((), [])


async def test_a_database_that_cannot_be_used_fails_the_start_up(tmp_path):
    (tmp_path / "jobs.db").write_text("This is not a database. " * 100)
    async with lifespan(with_jobs(tmp_path / "jobs.db")) as said:
        pass
    assert [each["type"] for each in said] == ["lifespan.startup.failed"]
    assert "jobs.db" in said[0]["message"]


@pytest.mark.parametrize("is_supervised", [False, True])
async def test_an_app_that_enters_the_queue_itself_fails_to_start(database, is_supervised):
    @asynccontextmanager
    async def enters(app):
        async with jobs:
            yield

    jobs = JobQueue(database, runtime=(runtime := one_worker()))
    app = RuntimeMiddleware(Starlette(lifespan=enters), runtime=runtime, jobs=jobs)
    async with lifespan(app, Service(is_supervised=is_supervised)) as said:
        pass
    assert [each["type"] for each in said] == ["lifespan.startup.failed"]
    assert "already been entered" in said[0]["message"]


async def test_with_no_lifespan_the_first_requests_enter_the_queue(database):
    jobs = JobQueue(database, runtime=(runtime := one_worker()))
    app = RuntimeMiddleware(no_lifespan, runtime=runtime, jobs=jobs)
    try:
        await asyncio.gather(*(app({"type": "websocket"}, None, None) for _ in range(3)))
        assert await jobs.wait((await jobs.enqueue(ECHO, 1)).id) == [[1], {}]
    finally:
        await jobs.__aexit__()
        await runtime.shutdown()


def test_the_queue_must_have_the_same_runtime(database):
    for jobs, kind, cause in (
        (JobQueue(database), ValueError, "has no runtime"),
        (JobQueue(database, runtime=one_worker()), ValueError, "has another runtime"),
        ("postgresql://me:secret@127.0.0.1/shop", TypeError, "JobQueue, not a str$"),
    ):
        with pytest.raises(kind, match=cause):
            RuntimeMiddleware(no_lifespan, runtime=one_worker(), jobs=jobs)


def test_an_app_with_no_jobs_never_imports_them():
    code = """if True:
        import sys, yatta, yatta._cli, yatta._server.member, yatta._server.supervisor, yatta.django
        yatta.asgi.RuntimeMiddleware(None, runtime=yatta.create_runtime())
        print(*sys.modules)
    """
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"yatta.jobs", "django"} & set(loaded)


@pytest.mark.parametrize("has_runtime", [False, True])
async def test_a_web_tier_that_only_enqueues_serves_the_probes_and_runs_nothing(
    database, has_runtime
):
    jobs = JobQueue(database, runtime=one_worker() if has_runtime else None)
    app = RuntimeMiddleware(no_lifespan, jobs=jobs)
    async with lifespan(app), httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
        job = await jobs.enqueue(ECHO)
        for probe in "healthz", "readyz":
            assert (await client.get(f"http://web/{probe}")).status_code == 200
        assert not queue_control_of(jobs).is_hosted_on_this_loop()
    assert (await jobs.get(job.id)).attempts == ()
    with pytest.raises(TypeError, match="a runtime; or jobs"):
        RuntimeMiddleware(no_lifespan)
