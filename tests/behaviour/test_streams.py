"""Generators, in every role."""

import asyncio

import pytest

import yatta
from support import everyday, jobs


@pytest.fixture(params=["cpu", "io", "dedicated"])
async def runtime(request, start):
    subsystem = yatta.define_subsystem("jobs", everyday, workload=request.param)
    counts = {f"{kind}_workers": int(kind == request.param) for kind in ("cpu", "io")}
    return await start(subsystem, kill_grace_ms=20_000, **counts)


async def read(stream):
    async with stream as items:
        return [item async for item in items]


async def test_items_arrive_in_order(runtime):
    for generator in (everyday.numbers, everyday.numbers_async, yatta.ref("jobs", "numbers")):
        assert await read(runtime.stream(generator, 2000)) == list(range(2000))
    assert await read(runtime.stream(everyday.rows)) == list(range(1000))
    large = bytes(600_000)
    assert await read(runtime.stream(everyday.repeat, large, 5)) == [large] * 5


async def test_an_item_arrives_before_the_next_is_made(runtime, door):
    async with runtime.stream(everyday.one_then, jobs.hold, door.path) as items:
        assert await anext(items) == "first"
        visitor = await door.arrival()
        visitor.release()
        assert await anext(items) == visitor.pid


@pytest.mark.parametrize("generator", [everyday.endless, everyday.endless_async])
async def test_a_slow_reader_holds_it_back_and_leaving_runs_its_finally(
    runtime, generator, tmp_path
):
    worker, journal = await runtime.run(everyday.pid_for, 0), tmp_path / "made"
    async with runtime.stream(generator, journal) as items:
        for expected in range(300):
            assert await anext(items) == expected
    assert journal.with_suffix(".closed").exists()
    assert int(journal.read_text() or 0) <= 300 + 256
    assert await runtime.run(everyday.pid_for, 0) == worker


async def test_leaving_stops_a_generator_in_the_middle_of_a_step(runtime, door):
    async with runtime.stream(everyday.one_then, jobs.spin, door.path):
        visitor = await door.arrival()
    await visitor.leaves()
    assert await runtime.run(everyday.pid_for, 0) == visitor.pid


async def test_under_abandon_leaving_still_ends_it_at_the_next_item(start, tmp_path):
    runtime = await start(on_timeout="abandon", kill_grace_ms=20_000)
    async with runtime.stream(everyday.endless, tmp_path / "made") as items:
        await anext(items)
    assert (tmp_path / "made.closed").exists()


async def test_a_crash_follows_the_items_before_it_and_is_not_retried(runtime, door):
    stream = runtime.options(retries=3).stream(everyday.one_then_hold_then_crash, door.path)
    async with stream as items:
        (await door.arrival()).release()
        await runtime.drain(60_000)
        assert [await anext(items) for _ in range(3)] == [0, 1, 2]
        with pytest.raises(yatta.WorkerCrashError):
            await anext(items)


async def test_a_deadline_follows_the_items_before_it(runtime, tmp_path):
    seen = []
    async with runtime.options(timeout_ms=1000).stream(everyday.endless, tmp_path / "n") as items:
        await runtime.drain(60_000)
        with pytest.raises(yatta.TaskTimeoutError):  # noqa: PT012
            async for item in items:
                seen.append(item)
    assert seen == list(range(len(seen)))
    assert seen


async def test_mistakes_are_explained(runtime):
    for generator in (everyday.numbers, everyday.numbers_async):
        with pytest.raises(yatta.PayloadError, match=r"runtime\.stream"):
            await runtime.run(generator, 1)
    with pytest.raises(TypeError, match=r"Use run\(\)"):
        await read(runtime.stream(everyday.invert, 1))
    with pytest.raises(yatta.PayloadError, match=r"An item of one_then \(lock\)"):
        await read(runtime.stream(everyday.one_then, jobs.make_lock))
    with pytest.raises(yatta.PayloadError, match=r"jobs\.one_then could not be unpickled"):
        await read(runtime.stream(everyday.one_then, jobs.make_unloadable))
    with pytest.raises(ZeroDivisionError):
        await read(runtime.stream(everyday.one_then, everyday.invert, 0))
    with pytest.raises(RuntimeError, match="async with"):
        await anext(runtime.stream(everyday.numbers, 1))


async def test_a_shutdown_ends_a_reader_that_is_waiting(runtime, door):
    reader = asyncio.create_task(read(runtime.stream(everyday.one_then, jobs.spin, door.path)))
    await door.arrival()
    await runtime.shutdown()
    with pytest.raises(yatta.RuntimeClosedError):
        await reader
