"""`map`, `broadcast` and `key`."""

import asyncio
import itertools
import threading
from contextlib import aclosing, suppress

import pytest

import yatta
from support import everyday, jobs
from support.door import ready_pids


async def read(mapping):
    async with mapping as results:
        return [result async for result in results]


async def test_map_keeps_the_order_of_plain_and_async_iterables(each_role):
    for items in (range(3000), everyday.numbers_async(3000)):
        assert await read(each_role.map(jobs.echo, items)) == list(range(3000))
    assert await read(each_role.map(jobs.echo, [])) == []


async def test_unordered_results_do_not_wait_for_a_slow_one(start, door):
    runtime = await start(cpu_workers=2)
    async with runtime.map(jobs.hold, [door.path] * 2, ordered=False) as results:
        visitors = [await door.arrival(), await door.arrival()]
        for visitor in reversed(visitors):
            visitor.release()
            assert await anext(results) == visitor.pid


async def test_map_takes_only_a_window_from_an_endless_iterable(start):
    runtime, source = await start(), itertools.count()
    async with runtime.map(jobs.echo, source) as results:
        for expected in range(5000):
            assert await anext(results) == expected
        await runtime.drain(60_000)
    assert next(source) < 5000 + 3000


async def test_an_item_is_not_dispatched_until_a_worker_is_free_and_leaving_cancels(start, door):
    runtime = await start(kill_grace_ms=60_000)
    async with runtime.map(jobs.spin, itertools.repeat(door.path)):
        visitor = await door.arrival()
        assert runtime.get_active_task_count() == 1
    assert runtime.get_active_task_count() == 0
    assert await runtime.run(jobs.pid) == visitor.pid
    assert door.visits == 1


async def test_failures_take_their_items_place_or_end_the_map(start):
    runtime, items = await start(), [1, 0, threading.Lock(), 4]
    outcomes = await read(runtime.map(everyday.invert, items, return_exceptions=True))
    assert list(map(type, outcomes)) == [float, ZeroDivisionError, yatta.PayloadError, float]
    with pytest.raises(ZeroDivisionError):
        await read(runtime.map(everyday.invert, items))
    with pytest.raises(yatta.HandlerNotFoundError):
        await read(runtime.map(yatta.ref("a", "b"), itertools.count(), return_exceptions=True))


async def test_a_failing_iterable_raises_after_the_results_before_it(start):
    async with (await start()).map(jobs.echo, (1 // n for n in (1, 1, 0))) as results:
        assert [await anext(results), await anext(results)] == [1, 1]
        with pytest.raises(ZeroDivisionError):
            await anext(results)


async def test_broadcast_reaches_each_worker_once_even_a_busy_one(start, door):
    runtime = await start(cpu_workers=3)
    busy, visitor = runtime.submit(jobs.hold, door.path), await door.arrival()
    broadcast = asyncio.create_task(runtime.broadcast(jobs.pid))
    await runtime.run(jobs.pid)
    visitor.release()
    assert await broadcast == [each.pid for each in runtime.get_health().workers]
    assert await busy in ready_pids(runtime)


async def test_equal_keys_reach_the_same_slot_even_after_a_crash(start):
    runtime = await start(yatta.define_subsystem("jobs", everyday), cpu_workers=3)

    async def slots():
        calls = (runtime.options(key=n * 6).run(everyday.introspect) for n in range(30))
        return [each[3] for each in await asyncio.gather(*calls)]

    before = await slots()
    with pytest.raises(yatta.WorkerCrashError):
        await runtime.options(key=0).run(jobs.leave, 1)
    assert await slots() == before
    assert len(set(before)) == 3
    with pytest.raises(TypeError, match="key must be hashable"):
        runtime.options(key=[])


async def test_leaving_ends_an_iterable_that_swallows_its_cancellation(start):
    waiting = asyncio.Event()

    async def stubborn():
        while True:
            waiting.set()
            with suppress(asyncio.CancelledError):
                await asyncio.Event().wait()
            yield 1

    runtime = await start()
    async with aclosing(stubborn()) as source, runtime.map(jobs.echo, source):
        await waiting.wait()
    assert runtime.get_active_task_count() == 0


async def test_an_iterable_that_is_cancelled_does_not_pass_for_complete(start):
    async def cancelled():
        yield 1
        raise asyncio.CancelledError

    with pytest.raises(RuntimeError, match="cancelled before its end"):
        await read((await start()).map(jobs.echo, cancelled()))


async def test_a_finished_result_does_not_wait_for_its_argument_to_be_freed(start, door):
    runtime = await start()
    await asyncio.gather(*(runtime.submit(bool, n) for n in range(300)))
    calls = [runtime.submit(bool, each) for each in (1, 1, jobs.FreedAtTheDoor(door.path), 1)]
    visitor = await door.arrival()
    assert await calls[2]
    visitor.release()
    assert await calls[3]


@pytest.mark.parametrize("last", ["slow", "crash"])
async def test_a_finished_result_waits_for_no_later_task_of_its_batch(start, door, last):
    runtime = await start(on_crash="requeue")
    for ahead in (1, 2, 30):
        await asyncio.gather(*(runtime.submit(jobs.mostly_quick, n) for n in range(300)))
        calls = [runtime.submit(jobs.mostly_quick, n) for n in range(1, ahead + 2)]
        culprit = runtime.submit(jobs.mostly_quick, 1, door.path if last == "slow" else last)
        behind = runtime.submit(jobs.mostly_quick, 2)
        assert await asyncio.gather(*calls) == [n if n % 3 else [n] for n in range(1, ahead + 2)]
        if last == "slow":
            (await door.arrival()).release()
        (outcome,) = await asyncio.gather(culprit, return_exceptions=True)
        assert type(outcome) is (int if last == "slow" else yatta.WorkerCrashError)
        assert await behind == 2
    assert all(each.outcomes["error"] == 0 for each in runtime.get_metrics().handlers)
