"""A member that a rolling restart has replaced stays for its running jobs, within bounds."""

import asyncio
import os
import signal

import psutil
import pytest

from jobs.serving.service import STARTED, launch, status_of, write_main
from jobs.tools import ECHO, HOLD, errors, until, until_job

SHORT_DRAIN = "--drain-timeout-ms", 50
STAYS = r"Member (\d+) has been replaced, and stays until its jobs end"
CUT_SHORT = "failed", ["RuntimeClosedError"]


@pytest.fixture
def database(tmp_path):
    return str(tmp_path / "jobs.db")


@pytest.fixture
def hold(client, ledger):
    """Begins a job that cannot be tried again, and that runs until the ledger is released."""

    async def hold(**options):
        count = len(ledger.entries("began"))
        job = await client.options(max_attempts=1, **options).enqueue(HOLD, ledger.path)
        await ledger.until("began", count + 1)
        return job

    return hold


async def outcome(client, job):
    job = await until_job(client, job, lambda job: job.state != "running")
    return job.state, errors(job)


async def exits(server, member):
    await server.logged(f"Member {member} exited with code 0")


@pytest.mark.parametrize(("command", "hangs"), [("serve", 0), ("serve", 1), ("work", 0)])
async def test_a_job_outlasts_the_drain_and_the_restart_does_not_wait(
    tmp_path, database, client, ledger, hold, command, hangs
):
    write_main(tmp_path)
    if hangs:
        (tmp_path / "hang").touch()
    async with launch(command, tmp_path, database, *SHORT_DRAIN, "--admin-port", 0) as server:
        job = await hold()
        assert await server.restart() == "complete"
        old = await server.logged(STAYS)
        assert "Still running: work.hold (1)." in server.log
        await client.wait((await client.enqueue(ECHO)).id)
        status = await status_of(server)
        assert [each["state"] for each in status["members"]] == ["draining", "serving"]
        assert status["verdict"]["findings"] == []
        ledger.release()
        assert await client.wait(job.id) == 1
        await exits(server, old)
        assert "drain_timeout" not in [e["kind"] for e in (await status_of(server))["timeline"]]
        assert ("did not finish in time" in server.log) == hangs
    assert "timed out" not in server.log
    assert "Traceback" not in server.log


CALLS = """
from jobs import handlers

@asynccontextmanager
async def lifespan(app):
    yield
    await runtime.run(handlers.echo)
    print("the app has shut down", flush=True)

async def call(request):
    await runtime.run(handlers.hold, "call")

async def leave(request):
    app.state.call = asyncio.ensure_future(runtime.run(handlers.hold, "call"))
    return JSONResponse(None)

app = Starlette(routes=[Route("/call", call), Route("/leave", leave)], lifespan=lifespan)
app.add_middleware(yatta.asgi.RuntimeMiddleware, runtime=runtime, jobs=jobs)
"""


async def test_a_request_and_the_apps_shutdown_do_not_wait_for_a_job(
    tmp_path, database, client, ledger, hold
):
    write_main(tmp_path, "workers = 3", CALLS)
    async with launch("serve", tmp_path, database, *SHORT_DRAIN) as server:
        await server.ready()
        job = await hold()
        request = asyncio.create_task(server.request("/call"))
        await until((tmp_path / "call").exists)
        assert await server.restart() == "complete"
        assert (await request).status == 503
        await server.logged("the app has shut down")
        await server.logged(STAYS)
        assert "1 task(s) still in flight, and 1 request(s)" in server.log
        assert "Cut short: 'work.hold' (1)." in server.log
        ledger.release()
        assert await client.wait(job.id) == 1


async def test_a_call_of_no_request_gets_only_the_drain(tmp_path, database, client, ledger, hold):
    write_main(tmp_path, "workers = 3", CALLS)
    async with launch("serve", tmp_path, database, *SHORT_DRAIN) as server:
        await server.ready()
        job = await hold()
        await server.request("/leave")
        await until((tmp_path / "call").exists)
        assert await server.restart() == "complete"
        await until(lambda: "ended" in (tmp_path / "call").read_text())
        ledger.release()
        assert await client.wait(job.id) == 1
    assert "Cut short: 'work.hold' (1)." in server.log


async def test_a_job_with_no_deadline_gets_only_the_drain(tmp_path, database, client, ledger, hold):
    write_main(tmp_path, "workers = 2")
    async with launch("work", tmp_path, database, *SHORT_DRAIN) as server:
        endless, bounded = await hold(timeout_ms=0), await hold()
        assert await server.restart() == "complete"
        assert await outcome(client, endless) == CUT_SHORT
        ledger.release()
        assert await client.wait(bounded.id) == 1


async def test_a_member_stays_no_longer_than_its_jobs_deadline(tmp_path, database, client, hold):
    write_main(tmp_path)
    async with launch("work", tmp_path, database, *SHORT_DRAIN) as server:
        job = await hold(timeout_ms=5000)
        assert await server.restart() == "complete"
        await exits(server, server.members[0])
    assert await outcome(client, job) == ("failed", ["TaskTimeoutError"])


async def test_a_further_restart_cuts_the_older_member_short_unless_its_boot_fails(
    tmp_path, database, client, ledger, hold
):
    write_main(tmp_path)
    async with launch("work", tmp_path, database, *SHORT_DRAIN) as server:
        first = await hold()
        assert await server.restart() == "complete"
        second = await hold()
        write_main(tmp_path, "raise LookupError('a bad release')")
        assert await server.restart() == "abandoned"
        oldest = await server.logged(STAYS)
        assert "must now exit" not in server.log
        write_main(tmp_path)
        assert await server.restart() == "complete"
        await exits(server, oldest)
        assert f"Member {oldest} must now exit" in server.log
        assert await outcome(client, first) == CUT_SHORT
        await server.logged(STAYS, 2)
        ledger.release()
        assert await client.wait(second.id) == 1


@pytest.mark.parametrize(
    ("command", "whom", "number"),
    [
        ("serve", "supervisor", signal.SIGTERM),
        ("work", "supervisor", signal.SIGTERM),
        ("work", "supervisor", signal.SIGKILL),
        ("work", "member", signal.SIGTERM),
    ],
)
async def test_a_stop_cuts_the_old_member_short(
    tmp_path, database, client, hold, command, whom, number
):
    write_main(tmp_path)
    async with launch(command, tmp_path, database, *SHORT_DRAIN) as server:
        job = await hold()
        assert await server.restart() == "complete"
        old = int(await server.logged(STAYS))
        os.kill(old if whom == "member" else server.pid, number)
        assert await outcome(client, job) == CUT_SHORT
    assert "Cut short: 'work.hold' (1)." in server.log
    assert "did not stop in time" not in server.log
    assert len(server.members) == 2


async def test_a_stop_gives_the_old_member_a_whole_drain_from_then(
    tmp_path, database, client, ledger, hold
):
    write_main(tmp_path)
    async with launch("work", tmp_path, database, "--drain-timeout-ms", 3000) as server:
        job = await hold()
        assert await server.restart() == "complete"
        await server.logged(STAYS)
        server.signal()
        await server.logged("must now exit")
        ledger.release()
        assert await server.exit_code() == 0
    assert await client.wait(job.id) == 1


@pytest.mark.parametrize("why", ["reload", "exclusive", "signalled"])
async def test_other_replacements_give_a_job_only_the_drain(tmp_path, database, client, hold, why):
    exclusive = "options, workers = dict(workload='dedicated', exclusive=True), 0"
    write_main(tmp_path, exclusive if why == "exclusive" else "")
    options = ["--reload"] if why == "reload" else []
    async with launch("serve", tmp_path, database, *SHORT_DRAIN, *options) as server:
        await server.ready()
        job = await hold()
        if why == "signalled":
            os.kill(server.members[0], signal.SIGTERM)
        else:
            server.signal(signal.SIGHUP)
        await exits(server, server.members[0])
    assert await outcome(client, job) == CUT_SHORT


BLOCKS = "import signal, time; signal.signal(signal.SIGUSR1, lambda *_: time.sleep(600))"


async def test_only_an_old_member_whose_loop_is_blocked_is_killed(
    tmp_path, database, client, ledger, hold
):
    """The blocked one was replaced last, so by its death the other has outlived the same limit."""
    write_main(tmp_path, BLOCKS)
    async with launch("work", tmp_path, database, *SHORT_DRAIN, "--processes", 2) as server:
        await server.logged(STARTED)
        await hold()
        await hold()
        assert await server.restart() == "complete"
        await server.logged(STAYS, 2)
        healthy, blocked = server.members[:2]
        job_of = {
            parent.pid: entry.job_id
            for entry in ledger.entries("began")
            for parent in psutil.Process(entry.pid).parents()
        }
        left = psutil.Process(blocked).children(recursive=True)
        os.kill(blocked, signal.SIGUSR1)
        await server.logged(f"Member {blocked} did not stop in time")
        await until(lambda: not any(each.is_running() for each in left))
        ledger.release()
        assert await client.wait(job_of[healthy]) == 1
        await exits(server, healthy)
