"""`yatta.batched`. Calls that are made in one turn of the loop wait together."""

import asyncio

import numpy as np
import pytest

import yatta
from support import batching, jobs
from support.batching import first, lingering, sized, sized_async, spinning, splitting


def mounted(**options):
    return yatta.define_subsystem("model", "support.batching", **options)


async def together(caller, function, items):
    calls = [caller.submit(function, item) for item in items]
    return await asyncio.gather(*calls, return_exceptions=True)


def kinds(outcomes):
    return [type(each) for each in outcomes]


@pytest.mark.parametrize("workload", ["cpu", "io"])
async def test_calls_that_wait_together_run_together_and_fail_alone(start, workload):
    runtime = await start(mounted(workload=workload), io_workers=1, max_payload_bytes=400_000)
    for function in (sized, sized_async, yatta.ref("model", "sized")):
        assert await runtime.run(function, "one") == ("one", 1)
        expected = [(0, 4), (1, 4), (2, 4), (3, 4), (4, 2), (5, 2)]
        assert await together(runtime, function, range(6)) == expected
        outcomes = await together(runtime, function, ["fail alone", "lock", jobs.Unloadable(), 1])
        assert kinds(outcomes) == [ValueError, yatta.PayloadError, yatta.PayloadError, tuple]
        large = [bytes([number]) * 300_000 for number in range(4)]  # together, past the limit
        assert await together(runtime, function, large) == [(each, 4) for each in large]
        with pytest.raises(TypeError, match="one positional argument"):
            await runtime.run(function, 1, 2)
    by_name, by_function = runtime.submit(yatta.ref("model", "sized"), 1), runtime.submit(sized, 2)
    assert [await by_name, await by_function] == [(1, 2), (2, 2)]
    (handler,) = (each for each in runtime.get_metrics().handlers if each.handler == "sized_async")
    assert handler.batch_sizes == {1: 2, 2: 1, 4: 3}
    assert sum(handler.outcomes.values()) == 16


@pytest.mark.parametrize("workload", ["cpu", "io"])
async def test_the_payload_limit_is_each_results_own(start, workload):
    runtime = await start(mounted(workload=workload), io_workers=1, max_payload_bytes=300_000)
    sizes = [0, 20_000, 280_000, *[10_000] * 200]  # together, more than a frame may hold
    fitting = ["None", "1.5", "''", "'x' * 20_000", "(True, b'')", *(f"bytes({n})" for n in sizes)]
    failing = ["'x' * 300_001", "1 << 3_000_000", "bytes(300_001)", "KeyError('x' * 20_000)"]
    outcomes = await together(runtime, batching.evaluated, [*failing, *fitting])
    assert kinds(outcomes[:4]) == [*[yatta.PayloadError] * 3, KeyError]
    assert outcomes[4:] == list(map(eval, fitting))
    (handler,) = runtime.get_metrics().handlers
    assert sum(handler.batch_sizes.values()) == 1


async def test_an_item_may_be_shared_or_cross_by_value(start):
    runtime = await start()
    with yatta.share(np.arange(100_000)) as table:
        assert await together(runtime, batching.last_values, [table, table]) == [99_999] * 2
    outcomes = await together(runtime, sized, [lambda: 7, 1])
    assert (outcomes[0][0](), outcomes[0][1]) == (7, 2)


async def test_what_a_handler_may_return(start):
    runtime = await start()
    assert await together(runtime, first, [np.array([3, 4]), None]) == [3, 4]
    assert await together(runtime, first, [(3, 4), None]) == [3, 4]
    for returned, kind in ([1], ValueError), ("ab", TypeError), ({0: 1, 1: 2}, TypeError):
        outcomes = await together(runtime, first, [returned, None])
        assert kinds(outcomes) == [kind, kind]
        assert "first is batched" in str(outcomes[0])


@pytest.mark.parametrize(
    ("poison", "kind"), [("raise", LookupError), ("segfault", yatta.WorkerCrashError)]
)
async def test_a_failed_batch_fails_whole_unless_it_may_be_split(start, poison, kind):
    runtime = await start(mounted())
    assert kinds(await together(runtime, sized, [1, poison, 2])) == [kind] * 3
    outcomes = await together(runtime, splitting, ["about", 1, 2, 3, 4, poison, 6, 7, 8])
    assert kinds(outcomes) == [*[tuple] * 5, kind, *[tuple] * 3]
    assert outcomes[0][0] == 2


async def test_a_crash_among_concurrent_batches_fails_only_the_call_at_fault(start):
    runtime = await start(mounted(workload="dedicated", concurrency=4), cpu_workers=0)
    outcomes = await together(runtime, batching.side_by_side, ["segfault", 1, 2, 3, 4])
    assert kinds(outcomes) == [yatta.WorkerCrashError, *[tuple] * 4]


async def test_each_call_has_its_own_deadline_progress_and_cancellation(start, door):
    runtime = await start(mounted(), context=[batching.request_id])
    batching.request_id.set("r1")
    reports = []
    watched = runtime.options(timeout_ms=50_000, on_progress=lambda *each: reports.append(each))
    held = runtime.submit(sized, door.path)
    hasty = runtime.options(timeout_ms=300).submit(sized, 1)
    about = watched.submit(sized, "about")
    visitor = await door.arrival()
    held.cancel()
    with pytest.raises(yatta.TaskTimeoutError) as timeout:
        await hasty
    assert timeout.value.started
    visitor.release()
    attempt, remaining_ms, request_id = await about
    assert (attempt, remaining_ms > 30_000, request_id, reports) == (1, True, "none", [(3, None)])


async def test_a_batch_stops_when_nobody_waits_for_it(start, door):
    runtime = await start(mounted(), kill_grace_ms=30_000)
    calls = [runtime.submit(spinning, door.path) for _ in range(2)]
    visitor = await door.arrival()
    for call in calls:
        call.cancel()
    assert await visitor.leaves() == b"cleaned up"
    assert await runtime.run(jobs.pid) == visitor.pid


async def test_a_lingering_batch_goes_once_it_is_full(start):
    runtime = await start(mounted(timeout_ms=0))
    early = runtime.submit(lingering, 0)
    await runtime.run(jobs.pid)
    assert not early.done()
    assert [*await together(runtime, lingering, [1, 2]), await early] == [(1, 3), (2, 3), (0, 3)]


async def test_a_batch_lingers_no_longer_than_its_most_hurried_call_allows(start):
    runtime = await start(mounted(timeout_ms=0))
    patient = runtime.submit(lingering, 0)
    await runtime.run(jobs.pid)
    assert await runtime.options(timeout_ms=3000).run(lingering, 1) == (1, 2)
    assert await patient == (0, 2)


async def test_maps_threads_and_keys_batch_too_and_a_stream_is_refused(start):
    runtime = await start(mounted(), cpu_workers=2)
    async with runtime.map(sized, range(40)) as results:
        items, sizes = zip(*[each async for each in results], strict=True)
    assert (items, max(sizes)) == (tuple(range(40)), 4)
    async with runtime.map(sized, range(3), chunksize=3) as results:
        assert [each async for each in results] == [(0, 1), (1, 1), (2, 1)]
    assert await together(runtime.options(key="k"), sized, "ab") == [("a", 2), ("b", 2)]
    threads = [asyncio.to_thread(runtime.blocking.run, lingering, item) for item in "abc"]
    assert await asyncio.gather(*threads) == [("a", 3), ("b", 3), ("c", 3)]
    with pytest.raises(TypeError, match="cannot be streamed"):
        async with runtime.stream(sized, 1):
            pass


async def test_a_direct_call_is_a_batch_of_one():
    @yatta.batched()
    async def halve(numbers):
        return [each // 2 if each % 2 == 0 else ValueError(each) for each in numbers]

    assert (first([5]), await halve(4)) == (5, 2)
    with pytest.raises(ValueError, match="3"):
        await halve(3)
    with pytest.raises(ValueError, match="max_size"):
        yatta.batched(max_size=0)
    with pytest.raises(TypeError, match="parentheses"):
        yatta.batched(len)
    with pytest.raises(TypeError, match="generator"):
        yatta.batched()(batching.tokens)
