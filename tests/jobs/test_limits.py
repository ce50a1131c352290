"""Limits and groups, on real hosts. The simulation has them under faults."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack, closing

import pytest

import yatta
from jobs import declared
from jobs.tools import DECLARED, WORK, connect, sql, until
from yatta._wire.job_policy import policy_of
from yatta.jobs import JobQueue, _upkeep
from yatta.jobs._stores.location import store_maker

ON_IO = yatta.define_subsystem("declared", declared, workload="io")


@pytest.fixture
def log(tmp_path):
    (path := tmp_path / "log").touch()
    return str(path)


def events(log):
    with open(log) as file:
        return [line.split()[:2] for line in file]


def begun(log):
    return [label for sign, label in events(log) if sign == "+"]


@pytest.fixture
def io_host(host, start):
    async def io_host(**options):
        return await host(await start(ON_IO, WORK, io_workers=1, drain_timeout_ms=0), **options)

    return io_host


def ref(name):
    return yatta.ref("declared", name)


async def all_done(jobs, made):
    await asyncio.gather(*(jobs.wait(each.id) for each in made))


async def test_groups_take_turns_and_those_with_none_are_one(io_host, client, log):
    made = []
    for group, count in ("a", 30), (None, 30), ("b", 3):
        view = client.options(group=group)
        made += [await view.enqueue(ref("free"), log, str(group)) for _ in range(count)]
    await io_host(max_running=1)
    await all_done(client, made)
    assert Counter(begun(log)[:12])["b"] == 3
    assert min(Counter(begun(log)[12:40]).values()) >= 9


async def test_a_new_group_does_not_wait_until_a_flood_of_groups_is_sorted_out(client, database):
    await asyncio.gather(*(client.options(group=n).enqueue(ref("free")) for n in range(2_500)))
    last = await client.options(group="last").enqueue(ref("capped"))
    client._shared._run(lambda store: store.follow_hints(), writes=True)
    assert sql(database, f"SELECT hold FROM yatta_jobs WHERE id = {last.id}") == [(None,)]
    assert sql(database, "SELECT count(*) FROM yatta_job_hints") > [(0,)]


async def test_a_delayed_job_holds_up_none_in_its_group(io_host, client, log):
    await io_host()
    group = client.options(group="a")
    never = await group.options(delay_ms=10**9).enqueue(ref("free"), log, "never")
    soon = await group.options(delay_ms=300).enqueue(ref("free"), log, "soon")
    await all_done(client, [await group.enqueue(ref("free"), log, "now"), soon])
    assert (sorted(begun(log)), (await client.get(never.id)).state) == (["now", "soon"], "waiting")


async def test_a_limit_holds_across_hosts_and_handlers(io_host, client, log):
    made = [
        await client.options(group=group).enqueue(ref(name), log, str(group))
        for group in ("a", None, "b")
        for name in ("capped", "also_capped") * 5
    ]
    await asyncio.gather(io_host(), io_host())
    await all_done(client, made)
    running, most, most_in_group = Counter(), 0, 0
    for sign, label in events(log):
        running[label] += 1 if sign == "+" else -1
        most, most_in_group = max(most, running.total()), max(most_in_group, running[label])
    assert (most, most_in_group) == (3, 2)


async def test_a_group_at_its_limit_holds_up_no_other_job(io_host, client, log):
    await io_host(max_running=3)
    busy = client.options(group="a")
    slow = [await busy.enqueue(ref("capped"), log, "a", 600) for _ in range(5)]
    await all_done(client, [await client.options(group="b").enqueue(ref("capped"), log, "b")])
    await all_done(client, [await busy.enqueue(ref("free"), log, "free")])
    assert [(await client.get(each.id)).state for each in slow] == ["running"] * 2 + ["waiting"] * 3
    await client.cancel(slow[0].id)
    await until(lambda: begun(log).count("a") == 3)


async def test_a_cancelled_attempt_keeps_its_place_until_it_has_stopped(host, start, ledger):
    subsystem = yatta.define_subsystem("declared", declared, on_cancel="abandon")
    jobs = await host(await start(subsystem, WORK, cpu_workers=2))
    first, second = await jobs.enqueue_many(declared.stubborn, [ledger.path] * 2)
    await ledger.until("began")
    await jobs.cancel(first.id)
    await all_done(jobs, [await jobs.enqueue(declared.whose)])
    assert (await jobs.get(second.id)).attempts == ()
    ledger.release()
    await jobs.wait(second.id)
    assert [each.event for each in ledger.entries()] == ["began", "ended"] * 2


@pytest.mark.parametrize("group", [None, "a"])
async def test_ordered_jobs_keep_their_turn_through_attempts(io_host, client, log, group):
    view = client.options(group=group)
    made = [
        await view.enqueue(ref("in_order"), log, "1", 2),
        await view.options(priority=9).enqueue(ref("also_in_order"), log, "2"),
        await view.enqueue(ref("in_order"), log, "3"),
        await view.options(priority=5).enqueue(ref("in_order"), log, "4", 1),
        await view.enqueue(ref("also_in_order"), log, "5"),
    ]
    await client.cancel(made[2].id)
    await client.retry(made[2].id)
    await asyncio.gather(io_host(), io_host())
    await all_done(client, made)
    assert events(log) == [[sign, label] for label in "11124453" for sign in "+-"]


def test_a_rate_holds_in_any_span_and_stalls_nothing_else():
    jobs = JobQueue("never-opened.db", runtime=yatta.create_runtime(subsystems=[DECLARED, WORK]))
    with yatta.testing.jobs(jobs) as queue:
        jobs.blocking.enqueue(declared.paced, 0)
        assert len(queue.run()) == 1
        queue.advance(40_000)
        jobs.blocking.enqueue_many(declared.paced, range(1, 5))
        jobs.blocking.enqueue(declared.whose)
        results = []
        for ms in 0, 19_000, 2_000, 38_000, 2_000, 60_000:
            queue.advance(ms)
            results.append([each.result for each in queue.run()])
    assert results == [[1, None], [], [2], [], [3], [4]]


async def test_jobs_that_wait_at_a_limit_which_a_deploy_removed_are_released(
    io_host, client, log, database, monkeypatch
):
    monkeypatch.setattr(_upkeep, "_RECHECK_PARKED_S", 0)
    made = await client.options(group="a").enqueue(ref("free"), log, "a")
    sql(database, "DELETE FROM yatta_job_hints")
    sql(database, "UPDATE yatta_jobs SET hold = 'limit', turn_at = run_at")
    await io_host()
    await all_done(client, [made])
    assert begun(log) == ["a"]


def test_jobs_with_no_group_get_their_turn_under_a_limit():
    jobs = JobQueue("never-opened.db", runtime=yatta.create_runtime(subsystems=[DECLARED, WORK]))
    with yatta.testing.jobs(jobs) as queue:
        jobs.blocking.options(group="big").enqueue_many(declared.paced, range(12))
        queue.run()
        jobs.blocking.enqueue(declared.paced, "other")
        queue.advance(61_000)
        assert "other" in [each.result for each in queue.run()]


async def test_a_host_goes_by_its_own_policies_after_one_with_other_code(io_host, database, log):
    jobs = await io_host()
    await all_done(jobs, [await jobs.enqueue(declared.in_order, log, "1")])
    sql(database, "UPDATE yatta_job_handlers SET limit_name = NULL, on_failure = NULL")
    await all_done(jobs, [await jobs.enqueue(declared.in_order, log, "2")])
    await jobs.enqueue(declared.fail_for_another_subsystem)
    await until(lambda: sql(database, "SELECT 1 FROM yatta_jobs WHERE failed_id IS NOT NULL"))


@pytest.mark.parametrize("is_at_front", [False, True])
@pytest.mark.parametrize("lock", ["KEY SHARE", "UPDATE"])
async def test_a_locked_job_holds_up_none_in_its_group(postgres, start, log, lock, is_at_front):
    jobs = JobQueue(postgres, runtime=await start(ON_IO, WORK, io_workers=1))
    group = jobs.options(group="a")
    locked = await group.options(unique="k").enqueue(declared.free, log, "locked")
    others = [await group.enqueue(declared.free, log, "other") for _ in range(3)]
    if is_at_front:
        sql(postgres, f"UPDATE yatta_jobs SET hold = NULL, turn_at = run_at WHERE id = {locked.id}")
        sql(postgres, "DELETE FROM yatta_job_hints")
    async with AsyncExitStack() as stack:
        db = stack.enter_context(connect(postgres))
        db.execute(f"SELECT 1 FROM yatta_jobs WHERE id = {locked.id} FOR {lock}")
        await stack.enter_async_context(jobs)
        await all_done(jobs, others)
        db.commit()
        await all_done(jobs, [locked])
    assert begun(log) == ["other"] * 3 + ["locked"]


def test_an_ordered_claim_waits_while_another_host_releases_a_key(postgres):
    JobQueue(postgres).blocking.enqueue(ref("in_order"))
    sql(postgres, "INSERT INTO yatta_job_hints (unique_key) VALUES ('k')")
    store, policy = store_maker(postgres)(), policy_of(declared.in_order)
    with closing(store), connect(postgres) as other:
        other.execute("SELECT 1 FROM yatta_job_hints FOR UPDATE")
        for expected in 0, 1:
            with store.transaction(writes=True):
                store.publish({ref("in_order"): policy})
                assert len(store.claim(store.heads()[0], "host", 1, 1, policy)[0]) == expected
            other.commit()
