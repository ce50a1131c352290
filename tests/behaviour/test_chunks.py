"""A map with a `chunksize`."""

import asyncio
import functools
import itertools
import operator

import pytest

import yatta
from support import everyday, jobs


async def collect(caller, function, items, **options):
    async with caller.map(function, items, return_exceptions=True, **options) as results:
        return [each async for each in results]


@pytest.mark.parametrize("chunksize", [7, "auto"])
async def test_chunks_give_the_same_results(each_role, chunksize):
    items = [*range(300), "text", b"bytes", None, {"a": (1, 2)}, bytes(300_000)]

    async def one_by_one():
        for item in items:
            yield item

    for function in (
        jobs.echo,
        jobs.echo_async,
        yatta.ref("jobs", "echo"),
        functools.partial(jobs.echo),
    ):
        assert await collect(each_role, function, items, chunksize=chunksize) == items
    assert await collect(each_role, jobs.echo, one_by_one(), chunksize=chunksize) == items
    assert (
        sorted(await collect(each_role, jobs.echo, range(300), chunksize=chunksize, ordered=False))
        == items[:300]
    )


async def test_a_failure_is_its_own_items_unless_it_is_a_crash(start):
    runtime = await start(on_crash="requeue")
    calls = [
        int,
        jobs.make_lock,
        jobs.make_lock(),
        jobs.Unloadable(),
        jobs.make_unloadable,
        functools.partial(next, iter(())),
        functools.partial(everyday.invert, 0),
        str,
    ]
    outcomes = await collect(
        runtime, operator.call, [*calls, int, jobs.segfault], chunksize=len(calls)
    )
    assert [type(each) for each in outcomes] == [
        int,
        *[yatta.PayloadError] * 4,
        yatta.RemoteError,
        ZeroDivisionError,
        str,
        *[yatta.WorkerCrashError] * 2,
    ]


async def test_an_error_of_the_iterable_comes_after_its_items(start):
    runtime = await start()
    async with runtime.map(abs, (1 // n for n in (1, -1, 0)), chunksize=10) as results:
        assert [await anext(results), await anext(results)] == [1, 1]
        with pytest.raises(ZeroDivisionError):
            await anext(results)


async def test_auto_grows_its_chunks_and_holds_back_no_item(start):
    runtime = await start()
    async with runtime.map(abs, itertools.count(), chunksize="auto") as results:
        assert [await anext(results) for _ in range(50_000)] == list(range(50_000))
    assert sum(runtime.get_metrics().handlers[0].outcomes.values()) < 5_000
    answered = asyncio.Event()

    async def conversation():
        for number in range(20):
            yield number
            await answered.wait()
            answered.clear()

    async with runtime.map(abs, conversation(), chunksize="auto") as results:
        async for _ in results:
            answered.set()


async def test_auto_keeps_large_results_under_the_payload_limit(start):
    runtime = await start(max_payload_bytes=50_000)
    results = await collect(runtime, bytes, [5_000] * 300, chunksize="auto")
    assert results == [bytes(5_000)] * 300


async def test_a_task_groups_failure_is_its_own_items(each_role):
    outcomes = await collect(each_role, jobs.fail_in_a_task_group, [1, 0, 1], chunksize=3)
    assert [type(each) for each in outcomes] == [int, ExceptionGroup, int]


@pytest.mark.parametrize("chunksize", [1, 2])
async def test_a_handler_cannot_end_a_map_by_raising(start, chunksize):
    runtime = await start()
    async with runtime.map(jobs.throw, [StopAsyncIteration], chunksize=chunksize) as results:
        with pytest.raises(RuntimeError, match="StopAsyncIteration"):
            await anext(results)


@pytest.mark.parametrize("function", [jobs.spin, jobs.wrap_the_interrupt])
async def test_leaving_interrupts_a_chunk(each_role, door, function):
    async with each_role.map(function, [door.path] * 3, chunksize=3):
        visitor = await door.arrival()
    assert await visitor.leaves() == b"cleaned up"
    assert await each_role.run(jobs.pid) == visitor.pid
    assert door.visits == 1


@pytest.mark.parametrize("chunksize", [0, "big", 1.5])
def test_a_wrong_chunksize_is_named(chunksize):
    with pytest.raises((TypeError, ValueError), match="chunksize"):
        yatta.create_runtime().map(abs, [], chunksize=chunksize)
