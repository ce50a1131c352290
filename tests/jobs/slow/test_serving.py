"""Jobs under `yatta serve` and `yatta work`: stops, restarts, deaths and failed boots."""

import asyncio
import json
import os
import signal
from datetime import UTC, datetime, timedelta

import pytest

import yatta
from jobs.serving.service import STARTED, admin_page, launch, status_of, write_main
from jobs.tools import ECHO, errors, until, until_job

HOLD = yatta.ref("work", "hold")
both_commands = pytest.mark.parametrize("command", ["serve", "work"])


async def test_claiming_stops_at_the_signal_while_requests_go_on(
    tmp_path, database, client, ledger
):
    write_main(tmp_path)
    async with launch("serve", tmp_path, database) as server:
        await server.ready()
        held = await client.enqueue(HOLD, ledger.path)
        await ledger.until("began")
        request = asyncio.create_task(server.request("/slow"))
        await server.logged("a request has begun")
        late = await client.enqueue(ECHO)  # it is due, and the only worker is about to be free
        server.signal()
        await server.stops_accepting()
        ledger.release()
        assert await client.wait(held.id) == 1
        (tmp_path / "answer").touch()
        assert (await request).status == 200
        assert await server.exit_code() == 0
    late = await client.get(late.id)
    assert (late.state, late.attempts) == ("waiting", ())


@pytest.mark.parametrize(("command", "hangs"), [("serve", 0), ("serve", 1), ("work", 0)])
async def test_jobs_that_outlast_the_drain_are_given_back(
    tmp_path, database, client, ledger, command, hangs
):
    write_main(tmp_path, "workers = 2")
    if hangs:
        (tmp_path / "hang").touch()
    again = await client.enqueue(HOLD, ledger.path, is_stubborn=True)
    once = await client.options(max_attempts=1).enqueue(HOLD, ledger.path)
    async with launch(command, tmp_path, database, "--drain-timeout-ms", 50) as server:
        await ledger.until("began", 2)
        assert await server.stop() == 0
    again, once = await client.get(again.id), await client.get(once.id)
    assert (again.state, errors(again)) == ("waiting", [])
    assert (once.state, errors(once)) == ("failed", ["RuntimeClosedError"])
    assert "did not stop in time" not in server.log


@both_commands
async def test_restarts_lose_no_attempt(tmp_path, database, client, ledger, command):
    """Each SIGHUP overtakes the last, so some members are killed as they boot."""
    write_main(tmp_path)
    view, made = client.options(max_attempts=1), []

    async def feed():
        while True:
            items = [(ledger.path, len(made) + n, 0.01) for n in range(5)]
            made.extend(await view.enqueue_many(yatta.ref("work", "exclusive"), items))
            await client.wait(made[-5].id)

    async with launch(command, tmp_path, database, "--processes", 2) as server:
        await server.logged(STARTED)
        feeding = asyncio.create_task(feed())
        for _ in range(2):
            server.signal(signal.SIGHUP)
            await server.logged("is serving", len(server.members) + 1)
        assert await server.restart() == "complete"
        feeding.cancel()
        for job in made:
            await client.wait(job.id)
    began = [each.job_id for each in ledger.entries("began")]
    assert len(began) == len(set(began)) >= len(made) > 0
    assert "Traceback" not in server.log


async def test_an_old_member_finishes_its_job_while_the_new_one_claims(
    tmp_path, database, client, ledger
):
    write_main(tmp_path)
    async with launch("work", tmp_path, database, "--drain-timeout-ms", 60_000) as server:
        held = await client.enqueue(HOLD, ledger.path)
        await ledger.until("began")
        write_main(tmp_path, "raise LookupError('a bad release')")
        assert await server.restart() == "abandoned"
        write_main(tmp_path)
        assert await server.restart() == "complete"
        await client.wait((await client.enqueue(ECHO)).id)
        ledger.release()
        assert await client.wait(held.id) == 1
        await server.logged(f"Member {server.members[0]} exited with code 0")


async def test_a_killed_member_is_replaced_and_its_job_runs_again(
    tmp_path, database, client, ledger
):
    write_main(tmp_path)
    async with launch("work", tmp_path, database) as server:
        job = await client.enqueue(HOLD, ledger.path)
        await ledger.until("began")
        os.kill(int(await server.logged(r"Member (\d+) is serving")), signal.SIGKILL)
        await ledger.until("began", 2)
        ledger.release()
        assert await client.wait(job.id) == 2
        os.kill(server.members[-1], signal.SIGTERM)
        await server.logged("is serving", 3)
    assert errors(await client.get(job.id)) == ["HostLost", None]


async def test_members_drain_when_their_supervisor_is_killed(tmp_path, database, client, ledger):
    write_main(tmp_path)
    async with launch("work", tmp_path, database) as server:
        job = await client.enqueue(HOLD, ledger.path)
        await ledger.until("began")
        server.signal(signal.SIGKILL)
        await until(lambda: server.process.returncode)
        ledger.release()
        await server.exit_code()
    assert (await client.get(job.id)).result == 1


async def test_an_exclusive_member_exits_before_its_successor_boots(
    tmp_path, database, client, ledger
):
    write_main(tmp_path, "options, workers = dict(workload='dedicated', exclusive=True), 0")
    async with launch("work", tmp_path, database, "--processes", 2) as server:
        assert await server.exit_code() == 1
        assert "work is exclusive" in server.log
    async with launch("work", tmp_path, database) as server:
        job = await client.enqueue(HOLD, ledger.path)
        await ledger.until("began")
        restart = asyncio.create_task(server.restart())
        await server.logged("is draining")
        ledger.release()
        assert await restart == "complete"
        await client.wait((await client.enqueue(ECHO)).id)
    old, new = server.members
    assert server.log.index(f"Member {old} exited") < server.log.index(f"Member {new} is serving")
    assert (await client.get(job.id)).result == 1


async def test_the_admin_port_shows_a_running_job(tmp_path, database, client, ledger):
    write_main(tmp_path)
    options = "--admin-port", 0, "--log-format", "json"
    async with launch("work", tmp_path, database, *options) as server:
        job = await client.enqueue(HOLD, ledger.path)
        await until_job(client, job, lambda job: job.progress)
        status = await status_of(server)
        assert (status["app"], status["state"], status["active"]) == ("main:jobs", "serving", 1)
        assert "yatta_tasks" in await admin_page(server, "/metrics")
        ledger.release()
    assert "stopped" in [json.loads(line).get("event") for line in server.log.splitlines()]


async def test_the_verdict_names_a_handler_that_no_host_has_while_other_jobs_run(
    tmp_path, database, client, ledger
):
    async def status_with_a_running_job():
        status = await status_of(server)
        return any(queue["counts"].get("running") for queue in status["jobs"]) and status

    write_main(tmp_path)
    long_ago = datetime.now(UTC) - timedelta(minutes=5)
    await client.options(run_at=long_ago).enqueue(yatta.ref("work", "old_report"))
    await client.enqueue(HOLD, ledger.path)
    async with launch("work", tmp_path, database, "--admin-port", 0) as server:
        status = await until(status_with_a_running_job)
        ledger.release()
    [finding] = [each for each in status["verdict"]["findings"] if each["code"] == "jobs_behind"]
    assert "No host has the handler work.old_report" in finding["text"]
    assert status["jobs"][0]["unhandled"] == "work.old_report"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("main:nothing", "Cannot load the app 'main:nothing'"),
        ("main:app", "not a JobQueue: its type is Starlette"),
        ("main:bare", "has no runtime"),
    ],
)
async def test_a_wrong_name_gets_one_line(tmp_path, name, cause):
    write_main(tmp_path, "bare = yatta.jobs.JobQueue('jobs.db')")
    async with launch("work", tmp_path, "jobs.db", name) as server:
        assert await server.exit_code() == 1
    [line] = server.log.splitlines()
    assert cause in line


@both_commands
@pytest.mark.parametrize("name", ["jobs.db", "jobs.db-yatta-hosts"])
async def test_a_database_that_cannot_be_used_fails_the_boot(tmp_path, command, name):
    write_main(tmp_path)
    (tmp_path / name).write_text("This is not a database. " * 100)
    async with launch(command, tmp_path, "jobs.db") as server:
        assert await server.exit_code() == 1
    assert f"{name}'" in server.log
    assert not server.members


FAILS_ONCE = """
from yatta.jobs._control import QueueControl

starts = [QueueControl.start]

async def refuse(self):
    if starts:
        return await starts.pop()(self)
    os.unlink("outage")
    raise yatta.db.DatabaseError("The database has just gone.")

if os.path.exists("outage"):
    QueueControl.start = refuse
"""


@both_commands
async def test_a_member_that_cannot_enter_its_queue_after_its_boot_is_replaced(tmp_path, command):
    write_main(tmp_path, FAILS_ONCE)
    (tmp_path / "outage").touch()
    client = yatta.jobs.JobQueue(tmp_path / "jobs.db")
    async with launch(command, tmp_path, "jobs.db") as server:
        await client.wait((await client.enqueue(ECHO)).id)
        await server.logged("exited with code 1. Replacing it")
    assert "has just gone" in server.log


async def test_a_refused_password_stays_out_of_the_log(tmp_path, postgres):
    write_main(tmp_path)
    url = postgres.replace("@", "hunter2@", 1)
    async with launch("work", tmp_path, url) as server:
        assert await server.exit_code() == 1
    assert "password authentication failed" in server.log
    assert "hunter2" not in server.log
