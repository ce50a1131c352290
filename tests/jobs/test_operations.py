"""Filters, bulk actions, pauses and counts."""

import asyncio
import json
import subprocess
import sys

import pytest

import yatta
from jobs import declared, flows, handlers
from jobs.tools import DECLARED, ECHO, WORK, sql, until, until_job
from yatta.jobs import JobQueue
from yatta.jobs._stores import searches

SUBSYSTEMS = WORK, DECLARED, yatta.define_subsystem("flows", flows)


@pytest.fixture
async def jobs(host, start):
    return await host(await start(*SUBSYSTEMS, drain_timeout_ms=0), max_attempts=1)


async def ended(jobs, made):
    return await until_job(jobs, await made, lambda job: job.ended_at)


@pytest.mark.parametrize("small_group", [0, 100])
async def test_each_filter_alone_and_together(jobs, monkeypatch, small_group):
    monkeypatch.setattr(searches, "_SMALL_GROUP", small_group)
    acme = jobs.options(group="acme")
    done = await ended(jobs, acme.enqueue(handlers.same, 1))
    missing = await ended(jobs, acme.enqueue(handlers.fail_until, 9))
    refused = await ended(jobs, jobs.enqueue(handlers.give_up))
    dotted = await jobs.enqueue(yatta.ref("work.shop", "tasks.send"))
    flow = await ended(jobs, acme.enqueue(flows.forgetful, -1))
    [step] = await jobs.list(parent=flow.id)
    for filters, expected in [
        ({}, [step, flow, dotted, refused, missing, done]),
        ({"handler": "work"}, [refused, missing, done]),
        ({"handler": "work.same"}, [done]),
        ({"handler": handlers.same, "group": "acme"}, [done]),
        ({"handler": yatta.ref("work.shop", "tasks.send")}, [dotted]),
        ({"handler": "work.shop"}, [dotted]),
        ({"handler": "wor"}, []),
        ({"error": "GiveUp"}, [step, refused]),
        ({"error": "GiveUp", "handler": "work", "state": "failed"}, [refused]),
        ({"group": "acme"}, [step, flow, missing, done]),
        ({"group": "acme", "state": "failed", "error": "KeyError"}, [missing]),
        ({"parent": flow.id, "state": "done"}, []),
        ({"state": "failed", "limit": 2, "after": step.id}, [flow, refused]),
    ]:
        assert [each.id for each in await jobs.list(**filters)] == [j.id for j in expected], filters
    with pytest.raises(TypeError, match="no option 'tenant'"):
        await jobs.list(tenant="acme")


async def test_bulk_actions_work_through_many_and_pass_over_what_would_be_refused(client):
    await client.enqueue_many(ECHO, range(5_300))
    other = await client.enqueue(yatta.ref("mail", "send"))
    unique = client.options(unique="k")
    for _ in range(2):
        await client.cancel((await unique.enqueue(ECHO)).id)
    assert await client.delete_all(state="waiting") == 0
    assert await client.cancel_all(handler="work") == 5_300
    assert await asyncio.to_thread(client.blocking.retry_all, state="cancelled") == 5_301
    assert await client.cancel_all(handler=ECHO, state="waiting") == 5_301
    assert await client.delete_all(handler="work.echo") == 5_302
    assert await client.list() == [other]
    for method in client.retry_all, client.cancel_all, client.delete_all:
        with pytest.raises(ValueError, match="needs a filter"):
            await method(state=None)


async def test_only_whole_trees_are_retried_or_deleted(jobs, database):
    flow = await ended(jobs, jobs.enqueue(flows.mapped, [1, -1], False))
    asleep = await jobs.enqueue(flows.slow, 1)
    await until_job(jobs, asleep, lambda job: job.progress == (1, 1))
    assert await jobs.retry_all(error="GiveUp") == await jobs.delete_all(state="done") == 0
    assert await jobs.retry_all(state="failed") == 1
    await until_job(jobs, flow, lambda job: job.ended_at)
    assert await jobs.delete_all(handler="flows") == 1
    assert len(sql(database, "SELECT 1 FROM yatta_jobs")) == 2


async def test_a_workflow_is_cancelled_before_it_can_see_that_its_steps_were(jobs, client):
    await jobs.pause(flows.refuse)
    made = [await jobs.options(group="a").enqueue(flows.mapped, [1] * 150, True) for _ in range(4)]
    for each in made:
        await until_job(jobs, each, lambda job: job.progress)
    assert await client.cancel_all(group="a") == 604
    assert {(await jobs.get(each.id)).state for each in made} == {"cancelled"}


def test_a_bulk_action_touches_none_that_has_ended_since_it_was_counted(client):
    older, newer = client.blocking.enqueue_many(ECHO, range(2))
    client.blocking.cancel(newer.id)
    seen, apply = client._shared.preview("delete", {"state": "cancelled"})
    client.blocking.cancel(older.id)
    assert (seen.jobs, apply(), [each.id for each in client.blocking.list()]) == (1, 1, [older.id])


async def test_a_failed_step_is_among_the_latest_failures(jobs):
    await ended(jobs, jobs.enqueue(flows.mapped, [-1], True))
    assert [each.handler for each in (await jobs._shared.summary()).failures] == ["refuse"]


async def test_a_job_behind_its_key_is_not_blamed_on_the_workers(jobs, ledger):
    await jobs.options(unique="k").enqueue(handlers.hold, ledger.path)
    await ledger.until("began")
    await jobs.options(unique="k").enqueue(handlers.hold, ledger.path)
    assert (await jobs.counts())["work.hold"].held == "unique"


async def test_the_queue_that_pauses_obeys_at_once(jobs):
    for _ in range(10):
        await jobs.pause(ECHO)
        held = await jobs.enqueue(ECHO)
        assert (await jobs.get(held.id)).state == "waiting"
        await jobs.resume(ECHO)
        await jobs.wait(held.id)


async def test_a_pause_holds_on_every_host_and_after_a_restart(jobs, client, host, ledger):
    running = await jobs.enqueue(handlers.hold, ledger.path)
    await ledger.until("began")
    await client.pause("work")
    await until(lambda: jobs._shared._host._producer.pauses)
    held = await client.enqueue(ECHO)
    await host()
    ledger.release()
    await client.wait(running.id)
    await jobs.wait((await jobs.enqueue(declared.whose)).id)
    counts = (await client.counts())["work.echo"]
    assert (counts.due, counts.held, (await client.get(held.id)).attempts) == (1, "paused", ())
    with pytest.raises(ValueError, match="All of 'work' is paused"):
        await client.resume(ECHO)
    await jobs.pause(handlers.same)
    await jobs.resume("work")
    await client.wait(held.id)
    await jobs.wait((await jobs.enqueue(handlers.same, 1)).id)


async def test_a_pause_gives_back_what_was_claimed_and_has_not_begun(host, start, client, door):
    runtime = await start(WORK, yatta.define_subsystem("calls", "support.jobs"))
    jobs = await host(runtime)
    call = runtime.submit(yatta.ref("calls", "hold"), door.path)
    visitor = await door.arrival()
    made = await until_job(jobs, await jobs.enqueue(ECHO), lambda job: job.state == "running")
    await client.pause(ECHO)
    assert (await until_job(jobs, made, lambda job: job.state == "waiting")).attempts == ()
    visitor.release()
    await call


async def test_counts_say_what_is_due_and_why_it_is_held(jobs):
    made = await jobs.enqueue_many(declared.paced, range(5))
    await jobs.wait(made[1].id)
    await jobs.cancel(made[4].id)
    await jobs.options(delay_ms=10**9).enqueue(ECHO)
    await jobs.enqueue(yatta.ref("work", "misspelt"))
    await until_job(jobs, await jobs.enqueue(flows.approval, 0), lambda job: job._row.waits_for)
    await ended(jobs, jobs.enqueue(handlers.give_up))
    counts = await jobs.counts()
    assert {
        name: (c.due, c.scheduled, c.done, c.failed, c.cancelled, c.held, c.oldest_wait_ms is None)
        for name, c in counts.items()
    } == {
        "declared.paced": (2, 0, 2, 0, 1, "limit", False),
        "flows.approval": (0, 1, 0, 0, 0, None, True),
        "work.echo": (0, 1, 0, 0, 0, None, True),
        "work.give_up": (0, 0, 0, 1, 0, None, True),
        "work.misspelt": (1, 0, 0, 0, 0, "no host", False),
    }


def test_the_commands(tmp_path):
    def run(*arguments, typed="", code=0):
        command = [sys.executable, "-m", "yatta", "jobs", *arguments]
        done = subprocess.run(
            command, cwd=tmp_path, input=typed, capture_output=True, text=True, check=False
        )
        assert done.returncode == code, done.stderr
        return done.stdout + done.stderr

    (tmp_path / "main.py").write_text("import yatta\njobs = yatta.jobs.JobQueue('jobs.db')")
    jobs = JobQueue(tmp_path / "jobs.db").blocking
    [first, *_] = jobs.options(group="acme").enqueue_many(ECHO, range(3))
    assert "Sent go" in run("send", first.id, "go", "-1")
    assert sql(str(tmp_path / "jobs.db"), "SELECT value FROM yatta_job_events") == [("[[-1],{}]",)]
    assert "must be JSON" in run("send", first.id, "go", "ada", code=1)
    assert "check its spelling" in run("pause", "wrok")
    assert run("pause", "work") == "Paused work.\n"
    assert json.loads(run("counts", "--json"))["work.echo"]["held"] == "paused"
    assert run("resume", "work") == "Resumed work. Paused now: wrok.\n"
    assert run("counts").split("\n")[1].split()[:3] == ["work.echo", "3", "0"]
    assert "Give --state" in run("cancel-all", "--yes", code=2)
    assert "This would cancel 3 jobs." in run("cancel-all", "--group", "acme", typed="n\n", code=1)
    assert "Cancelled 3 jobs." in run("cancel-all", "--handler", "work", typed="y\n")
    assert len(json.loads(run("list", "--group", "acme", "--state", "cancelled", "--json"))) == 3
    assert "Deleted 3 jobs." in run("delete-all", "--state", "cancelled", "--yes")
    assert run("retry-all", "--error", "KeyError") == "This would retry 0 jobs.\n"
