"""`yatta.share`: a value that crosses to each worker once."""

import asyncio
import copy
import functools
import threading
import time

import numpy
import pytest

import yatta
from support import jobs, sharing

SIZE = 100_000
NOTHING = (0, 0)


async def test_it_can_be_anywhere_in_the_arguments_and_counts_against_no_limit(start):
    runtime = await start(max_payload_bytes=10_000, max_queue_mb=0.01, io_workers=1)
    with yatta.share(numpy.ones(SIZE)) as table, yatta.share({"inner": table}) as outer:

        async def in_io_pool():
            return table.value.sum()

        calls = [
            runtime.submit(lambda: sharing.total(outer.value["inner"])),
            runtime.submit(sharing.total, table, "and a scalar"),
            runtime.submit(sharing.total, shared=table),
            runtime.submit(lambda rows: sharing.total(rows[0]["table"]), [{"table": table}]),
            runtime.submit(functools.partial(sharing.total, table)),
            runtime.submit(in_io_pool),
        ]
        assert await asyncio.gather(*calls) == [SIZE] * 6
        assert await runtime.broadcast(sharing.total, table) == [SIZE]
        async with runtime.stream(sharing.totals, table, 2) as items:
            assert [each async for each in items] == [SIZE] * 2
        for chunksize in (1, 4):
            fresh = (yatta.share(numpy.full(SIZE, n)) for n in range(6))
            async with runtime.map(sharing.total, fresh, chunksize=chunksize) as results:
                assert [each async for each in results] == [n * SIZE for n in range(6)]


async def test_arrays_of_every_layout_are_read_only_views(start):
    runtime, grid = await start(), numpy.arange(60_000.0).reshape(300, 200)
    arrays = {
        "whole": grid,
        "transposed": grid.T,
        "gaps": grid[::2, ::3],
        "tiny": numpy.array(7),
        "dates": numpy.arange(5).astype("datetime64[D]"),
        "records": numpy.ones(3, dtype=[("a", ">i4"), ("b", "U3")]),
    }
    others = {"empty": numpy.ones((0, 2)), "objects": numpy.array([{}, 1]), "bytes": bytes(10**6)}
    with yatta.share(arrays | others) as shared:
        numpy.testing.assert_equal(await runtime.run(sharing.value_of, shared), arrays | others)
        for key in arrays:
            with pytest.raises(ValueError, match="read-only"):
                await runtime.run(sharing.write_to, shared, key)
            with pytest.raises(ValueError, match="WRITEABLE"):
                shared.value[key].flags.writeable = True
        grid[:] = 0
        assert shared.value["whole"][1, 1] == 201
        assert copy.deepcopy(shared) is shared


async def test_each_worker_loads_it_once_and_it_outlives_a_crash(start):
    runtime = await start()
    with yatta.share([sharing.CountsLoads(), bytes(SIZE)]) as shared:
        for _ in range(2):
            calls = [runtime.submit(sharing.value_and_loads, shared) for _ in range(10)]
            assert await asyncio.gather(*calls) == [(["loaded", bytes(SIZE)], 1)] * 10
            with pytest.raises(yatta.WorkerCrashError):
                await runtime.run(jobs.leave, 3)


async def test_it_is_freed_in_the_worker_only_after_its_calls(each_role, door):
    async def holdings():
        await asyncio.sleep(0)  # the worker is told on the loop's next turn
        return await each_role.run(jobs.apply, sharing.holdings)

    def keep(shared):
        return each_role.submit(jobs.apply, sharing.keep, shared)

    blocker, visitor = each_role.submit(jobs.hold, door.path), await door.arrival()
    with yatta.share(numpy.ones(SIZE)) as closed:
        calls = [keep(closed), keep(yatta.share(numpy.ones(SIZE)))]
    with pytest.raises(yatta.PayloadError, match="has been closed"):
        keep(closed)
    with pytest.raises(ValueError, match="has been closed"):
        _ = closed.value
    visitor.release()
    await blocker
    assert await asyncio.gather(*calls) == [SIZE, SIZE]
    assert await holdings() == NOTHING
    with pytest.raises(ValueError, match="has been closed"):
        await each_role.run(jobs.apply, sharing.total_of_kept)


async def test_segments_and_large_arguments_in_one_batch_keep_their_order(start):
    runtime = await start(io_workers=1, cpu_workers=0, io_concurrency=512, task_timeout_ms=0)

    async def add(shared, array):
        return shared.value[0] + array[0]

    # These are more than the socket for descriptors has room for.
    pairs = [(yatta.share(numpy.full(9_000, n)), numpy.full(40_000, n)) for n in range(200)]
    calls = [runtime.submit(add, *pair) for pair in pairs]
    assert await asyncio.gather(*calls) == [2 * n for n in range(200)]


async def test_what_cannot_cross_says_why(start):
    runtime = await start()
    with pytest.raises(yatta.PayloadError, match=r"value to share \(lock\)"):
        yatta.share(threading.Lock())
    with pytest.raises(TypeError, match=r"yatta\.share"):
        yatta.Shared([1])
    with yatta.share(jobs.Unloadable()) as shared:
        for value in (shared, [shared], lambda: shared):
            with pytest.raises(yatta.PayloadError, match=r"result of echo.*use its \.value"):
                await runtime.run(jobs.echo, value)
        with pytest.raises(yatta.PayloadError, match="Shared value could not be unpickled"):
            await runtime.run(sharing.value_of, shared)


@pytest.mark.measures_memory
async def test_it_does_not_count_towards_a_workers_memory(start):
    runtime = await start(hard_memory_limit_mb=80, max_worker_memory_mb=80)

    def read(shared):
        total = sharing.total(shared)
        time.sleep(0.1)  # long enough to be sampled
        return total, jobs.pid()

    with yatta.share(numpy.ones(100 * 2**17)) as table:
        first = await runtime.run(read, table)
        assert await runtime.run(read, table) == first == (100 * 2**17, first[1])
