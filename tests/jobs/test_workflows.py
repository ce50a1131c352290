"""Workflows, on real workers and under a test's clock. The simulation has them under faults."""

import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from uuid import uuid4

import pytest

import yatta
from jobs import declared, flows
from jobs.flows import DAY
from jobs.tools import DECLARED, WORK, errors, sql, until, until_job
from yatta.jobs import JobCancelledError, JobFailedError, JobQueue, Limit, job, workflow
from yatta.jobs._filter import Filter
from yatta.jobs._rows import head_of
from yatta.jobs._stores.location import store_maker

FLOWS = yatta.define_subsystem("flows", flows)
SUBSYSTEMS = FLOWS, WORK, DECLARED


@pytest.fixture
async def jobs(host, start):
    """With one worker."""
    return await host(await start(*SUBSYSTEMS, context=[declared.tenant], drain_timeout_ms=0))


@pytest.fixture
def manual():
    """A queue under a test's clock, and what drives it."""
    jobs = JobQueue("never-opened.db", runtime=yatta.create_runtime(subsystems=SUBSYSTEMS))
    with yatta.testing.jobs(jobs) as queue:
        yield jobs.blocking, queue


async def result_of(jobs, *call):
    return await jobs.wait((await jobs.enqueue(*call)).id)


async def steps_of(jobs, parent):
    return [each for each in reversed(await jobs.list(limit=1000)) if each.parent_id == parent.id]


@pytest.mark.parametrize("workload", ["cpu", "io"])
async def test_steps_are_jobs_that_inherit_from_their_workflow(host, start, workload):
    subsystem = yatta.define_subsystem("flows", flows, workload=workload)
    jobs = await host(
        await start(subsystem, WORK, DECLARED, io_workers=1, context=[declared.tenant])
    )
    declared.tenant.set("acme")
    made = await jobs.options(group="acme", priority=7).enqueue(flows.book, flows.Page(9))
    assert await jobs.wait(made.id) == [[-9, 0, -1, -2], "cover", "acme"]
    done, steps = await jobs.get(made.id), await steps_of(jobs, made)
    assert (done.progress, errors(done)) == ((7, 7), [None])
    assert [each.handler for each in steps] == ["split", "same", *["turn"] * 4, "whose"]
    assert [(each.group, each._row.priority) for each in steps] == [("acme", 7)] * 6 + [("own", 3)]


async def test_a_tree_that_is_deeper_and_wider_than_the_pool_runs_on_one_worker(jobs):
    assert await result_of(jobs, flows.tree, 4) == 81
    assert await result_of(jobs, flows.chain, 30) == 870


async def test_a_crash_or_a_timeout_of_the_workflow_itself_repeats_no_step(jobs, tmp_path):
    made = await jobs.enqueue(flows.fragile, str(tmp_path))
    await jobs.wait(made.id)
    expected = ["WorkerCrashError"] * 5 + ["TaskTimeoutError", None]
    assert errors(await jobs.get(made.id)) == expected
    assert [errors(each) for each in await steps_of(jobs, made)] == [[None]] * 6


async def test_map_raises_the_first_failure_when_all_have_ended(jobs):
    made = await jobs.enqueue(flows.mapped, [1, -2, -3, 4], False)
    with pytest.raises(JobFailedError, match=r"JobFailedError: .*GiveUp: not -2"):
        await jobs.wait(made.id)
    assert [each.state for each in await steps_of(jobs, made)] == ["done", *["failed"] * 2, "done"]
    assert len((await jobs.get(made.id)).attempts) == 1
    outcomes = await result_of(jobs, flows.mapped, [*range(-250, 0), 5], True)
    assert ("not -250" in outcomes[0], "not -1" in outcomes[-2], outcomes[-1]) == (True, True, "5")
    assert await result_of(jobs, flows.mapped, [], False) == []


async def test_one_that_returns_waits_for_what_it_started(jobs):
    assert await result_of(jobs, flows.forgetful, 1) == "returned"
    assert [each.state for each in await jobs.list()] == ["done", "done"]
    with pytest.raises(JobFailedError, match="not -1"):
        await result_of(jobs, flows.forgetful, -1)


async def test_no_step_outlives_its_root(host, start, ledger):
    jobs = await host(await start(*SUBSYSTEMS, cpu_workers=2))
    deep = await jobs.enqueue(flows.spine, 20, ledger.path)
    await ledger.until("began")
    await jobs.cancel(deep.id)
    assert {each.state for each in await jobs.list()} == {"cancelled"}
    await ledger.until("ended")

    careless = await jobs.enqueue(flows.careless, ledger.path)
    await ledger.until("began", 2)
    await jobs.send(careless.id, "go")
    with pytest.raises(JobFailedError, match="KeyError"):
        await jobs.wait(careless.id)
    assert [each.state for each in await steps_of(jobs, careless)] == ["cancelled"]
    await ledger.until("ended", 2)


async def test_a_cancelled_step_can_be_caught_but_not_retried_alone(jobs, ledger):
    made = await jobs.enqueue(flows.undoing, ledger.path)
    await ledger.until("began")
    [step] = await steps_of(jobs, made)
    await jobs.cancel(step.id)
    assert await jobs.wait(made.id) == "undone"
    with pytest.raises(ValueError, match=f"Retry its workflow, job {made.id}"):
        await jobs.retry(step.id)


async def test_retry_keeps_what_is_done_and_a_failure_that_was_acted_on(jobs, tmp_path):
    (tmp_path / "stock").touch()
    made = await jobs.enqueue(flows.order, str(tmp_path))
    with pytest.raises(JobFailedError, match="ship"):
        await jobs.wait(made.id)
    (tmp_path / "charge").write_text("paid")
    (tmp_path / "ship").write_text("shipped")
    await jobs.retry(made.id)
    assert await jobs.wait(made.id) == ["refunded after FileNotFoundError", "shipped"]
    runs = {each.stem: len(each.read_text()) for each in tmp_path.glob("*.runs")}
    assert runs == {"stock": 1, "charge": 1, "ship": 2}


async def test_retry_goes_on_after_a_cancel(jobs, ledger):
    made = await jobs.enqueue(flows.spine, 2, ledger.path)
    await ledger.until("began")
    await jobs.cancel(made.id)
    with pytest.raises(JobCancelledError):
        await jobs.wait(made.id)
    await jobs.retry(made.id)
    await ledger.until("began", 2)
    ledger.release()
    assert (await jobs.wait(made.id), len(await jobs.list())) == (2, 4)


async def test_events_are_kept_in_order_whenever_they_come(jobs, client):
    early = await client.options(delay_ms=100).enqueue(yatta.ref("flows", "approval"), 0)
    await client.send(early.id, "approved", key := uuid4())
    await client.send(early.id, "other", 0)
    await until_job(client, early, lambda job: '"approved", 2' in (job._row.waits_for or ""))
    await client.send(early.id, "approved")
    assert await client.wait(early.id) == [key, None]
    with pytest.raises(ValueError, match="is done, so it can receive no event"):
        await client.send(early.id, "approved", 3)
    with pytest.raises(yatta.PayloadError, match=r"value\[0\] is of type complex"):
        await client.send(early.id, "approved", [1j])
    with pytest.raises(yatta.jobs.JobNotFoundError):
        await client.send("123456", "approved")


@pytest.mark.parametrize(("ms", "expected"), [(999, ["ada", "late"]), (1001, ["late", "ada"])])
def test_an_event_that_races_with_its_timeout_is_heard_exactly_once(manual, ms, expected):
    jobs, queue = manual
    made = jobs.enqueue(flows.approval, 1000)
    queue.run()
    queue.advance(ms)
    jobs.send(made.id, "approved", "ada")  # no host has looked since the time ran out
    for _ in range(2):
        queue.advance(2000)
        queue.run()
    assert jobs.get(made.id).result == expected


def test_one_that_sleeps_past_keep_ms_keeps_its_steps_and_logs_once(manual, caplog):
    jobs, queue = manual
    made = jobs.options(group="a", expires_ms=1000).enqueue(flows.slow, 30)
    for days in 0, 29:
        queue.advance(days * DAY)
        queue.run()
        assert [each.state for each in jobs.list()] == ["done", "waiting"]
    queue.advance(DAY + 1)
    assert [each.result for each in queue.run()] == [4, 6]
    assert caplog.messages == ["before", "between", "finally"]
    queue.advance(6 * DAY)
    queue.run()
    assert jobs.get(made.id).progress == (2, 2)
    queue.advance(2 * DAY)
    queue.run()
    assert jobs.list() == []


async def test_its_log_is_not_repeated_by_a_real_worker_and_its_tree_is_deleted_whole(
    host, start, caplog, database
):
    jobs = await host(await start(*SUBSYSTEMS), keep_ms=500)
    made = await jobs.enqueue(flows.slow, 0)
    assert (await jobs.wait(made.id), caplog.messages) == (6, ["before", "between", "finally"])
    await until(lambda: len(sql(database, "SELECT 1 FROM yatta_jobs")) != 3)
    assert sql(database, "SELECT 1 FROM yatta_jobs UNION SELECT 1 FROM yatta_job_events") == []


def deploy(manual, plan, before, after):
    jobs, queue = manual
    plan.write_text(before)
    made = jobs.enqueue(flows.deployed, str(plan))
    queue.run()
    plan.write_text(after)
    jobs.send(made.id, "go")
    ran = [(each.handler, *each.args) for each in queue.run() if each.parent_id]
    return jobs.get(made.id), ran


@pytest.mark.parametrize(
    ("before", "after", "result", "ran"),
    [
        ("double:1 wait", "same:5 double:1 wait double:1", [5, 2, 2], [("same", 5), ("double", 1)]),
        ("double:1 same:2 wait", "same:2 wait refuse:3", [2, 3], [("refuse", 3)]),
        ("double:1 double:2 same:3 wait", "same:3 double:2 wait double:1", [3, 4, 2], []),
        ("=pay:1 wait", "=pay:2 wait same:7", [1, 7], [("same", 7)]),
    ],
)
def test_a_deploy_may_add_drop_and_reorder_steps(manual, tmp_path, before, after, result, ran):
    ended, new = deploy(manual, tmp_path / "plan", before, after)
    assert (ended.result, new) == (result, ran)


@pytest.mark.parametrize("accepts", [False, True])
def test_a_changed_argument_starts_nothing_until_it_is_fixed_or_accepted(manual, tmp_path, accepts):
    (jobs, queue), plan = manual, tmp_path / "plan"
    ended, ran = deploy(manual, plan, "double:1 wait", "double:2 wait double:3")
    assert (errors(ended), ran) == (["WorkflowChanged"], [])
    assert "flows.double [[2],{}], and passed over" in ended.attempts[0].error.message
    assert "flows.double [[1],{}]" in ended.attempts[0].error.message
    if not accepts:
        plan.write_text("double:1 wait double:3")
    jobs.retry(ended.id, accept_changes=accepts)
    assert queue.run()[-1].result == ([4, 6] if accepts else [2, 6])


def test_accepting_a_change_once_is_enough_and_runs_nothing_again(manual, tmp_path):
    jobs, queue = manual
    before, after = "double:1 double:2 same:3 wait", "double:9 double:1 double:2 same:4 wait"
    ended, _ = deploy(manual, tmp_path / "plan", before, after)
    jobs.retry(ended.id, accept_changes=True)
    assert [each.result for each in queue.run()] == [18, 4, [18, 2, 4, 4]]


def test_a_set_that_it_is_given_has_the_same_order_in_every_process(manual):
    jobs, queue = manual
    jobs.enqueue(flows.spelling, frozenset("fedcba"))
    assert queue.run()[-1].result == [list("abcdef"), [2 * each for each in "uvwxyz"]]


def test_after_a_retry_no_sleep_of_the_failure_stands_for_another(manual, tmp_path):
    jobs, queue = manual
    made = jobs.enqueue(flows.patient, str(tmp_path / "file"))
    for ms in 0, 1001:
        queue.advance(ms)
        queue.run()
    (tmp_path / "file").touch()
    assert jobs.retry(made.id).state == "waiting"
    assert [each.handler for each in queue.run()] == ["needs"]


async def test_an_ended_workflow_holds_up_its_parent_and_its_key_until_its_steps_stop(
    host, start, ledger
):
    jobs = await host(await start(*SUBSYSTEMS, cpu_workers=2))
    made = await jobs.enqueue(flows.compensating, ledger.path)
    await ledger.until("began")
    await jobs.send((await steps_of(jobs, made))[0].id, "fail")
    assert (await jobs.wait(made.id))[-1] == "stopped"

    unique = jobs.options(unique="k")
    made = await unique.enqueue(flows.doomed, ledger.path)
    await ledger.until("began", 2)
    await jobs.cancel(made.id)
    assert (await jobs.wait((await unique.enqueue(flows.events, ledger.path)).id))[-1] == "stopped"


def test_a_job_that_fell_due_since_it_was_read_gets_no_later_turn(database):
    view = JobQueue(database).blocking.options(group="a", delay_ms=DAY)
    view.enqueue(yatta.ref("flows", "approval"))
    with closing(store_maker(database)()) as store, store.transaction(writes=True):
        [row] = store.newest(Filter(), 2**62, 1)
        store._execute("UPDATE yatta_jobs SET run_at = :now", now=store.time)  # as `send` would
        store._admit([("a", head_of(row))])
        assert [head.run_at for head in store.heads()] == [store.time]


def test_chance_in_an_argument_runs_its_step_once_and_is_reported(manual, tmp_path):
    jobs, queue = manual
    (tmp_path / "plan").write_text("same:random")
    jobs.enqueue(flows.deployed, str(tmp_path / "plan"))
    assert [errors(each) for each in queue.run()] == [[None], ["WorkflowChanged"]]


@pytest.mark.parametrize(
    ("how", "advice"),
    [
        ("no handler", "len is no subsystem's handler.*Define a subsystem"),
        ("called", "A step must be a handler, or ref"),
        ("value", r"args\[0\]\['flow'\] is of type Flow"),
        ("unique", "has no option 'unique'"),
        ("names", "Two steps are named 'x'"),
        ("catch", "write `except Exception`"),
        ("kept", "belongs to a run that has ended"),
        ("unstored", "result could not be stored.*complex"),
        ("steps", "may have 100000 steps. Split it"),
        ("results", "may take 32 MiB in all"),
    ],
)
def test_misuse_fails_it_at_once_and_says_what_to_do(manual, how, advice):
    jobs, queue = manual
    made = jobs.enqueue(flows.misuse, how)
    queue.run()
    assert len(jobs.get(made.id).attempts) == 1
    with pytest.raises(JobFailedError, match=advice):
        jobs.wait(made.id)
    assert how in ("unstored", "results") or len(jobs.list()) == 1


def test_a_function_that_cannot_be_a_workflow_is_refused():
    async def waits(flow): ...

    def yields(flow):
        yield

    def plain(flow): ...

    def other(flow): ...

    limited = job(limit=Limit("x", running=1))
    for write, advice in [
        (lambda: workflow(waits), "write it with `def`"),
        (lambda: workflow(yields), "cannot yield"),
        (lambda: workflow(lambda: None), "first parameter"),
        (lambda: workflow(limited(plain)), "takes no limit"),
        (lambda: limited(workflow(other)), "takes no limit"),
    ]:
        with pytest.raises(TypeError, match=advice):
            write()


def test_one_can_be_scheduled_and_unique():
    jobs = JobQueue("never-opened.db", runtime=yatta.create_runtime(subsystems=SUBSYSTEMS))
    jobs.schedule("often", flows.slow, args=[3], every_ms=DAY)
    with yatta.testing.jobs(jobs) as queue:
        unique = jobs.blocking.options(unique="k")
        first = unique.enqueue(flows.slow, 2)
        queue.run()
        second = unique.enqueue(flows.slow, 0)
        ended = []
        for _ in range(3):
            queue.advance(DAY + 1)
            ended.append([each.id for each in queue.run() if not each.parent_id])
        assert ended == [[], [first.id, second.id], []]
        assert sum(each.args == [3] for each in jobs.blocking.list()) == 1


async def test_show_prints_the_tree(jobs, database, tmp_path, ledger):
    made = await jobs.enqueue(flows.spine, 1, ledger.path)
    await ledger.until("began")
    (tmp_path / "main.py").write_text(f"import yatta\njobs = yatta.jobs.JobQueue({database!r})")

    def show(*options):
        command = [sys.executable, "-m", "yatta", "jobs", "show", made.id, *options]
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    hold, inner, _ = await jobs.list()
    assert f"└─ {inner.id}  flows.spine(0, " in (text := show())
    assert f"  waiting for its steps\n   └─ {hold.id}  work.hold(" in text
    assert json.loads(show("--json"))["steps"][0]["steps"][0]["args"] == [str(Path(ledger.path))]
