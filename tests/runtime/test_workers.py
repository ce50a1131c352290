"""The fork server, preloading and retirement."""

import asyncio
import os
import random
import signal

import numpy
import psutil
import pytest

import yatta
from support import everyday, jobs
from support.door import ready_pids, until


async def test_a_fork_server_that_dies_is_replaced_and_costs_no_call(start, door):
    runtime = await start()
    call, visitor = runtime.submit(jobs.hold, door.path), await door.arrival()
    os.kill(psutil.Process(visitor.pid).ppid(), signal.SIGKILL)
    visitor.release()
    assert await call == visitor.pid
    with pytest.raises(yatta.WorkerCrashError):
        await runtime.run(jobs.segfault)
    assert await runtime.run(jobs.pid) != visitor.pid


async def test_preloaded_modules_are_there_with_random_states_of_their_own(start):
    runtime = await start(preload=["numpy.random", "random"], max_tasks_per_worker=1)
    assert await runtime.run(eval, "'numpy' in __import__('sys').modules")
    for module in (random, numpy.random):
        draw = f"__import__('sys').modules['{module.__name__}'].random()"
        assert await runtime.run(eval, draw) != await runtime.run(eval, draw)


async def test_a_preload_that_fails_shows_why(start):
    with pytest.raises(yatta.MountError, match="No module named 'nowhere'"):
        await start(preload=["nowhere"])


@pytest.mark.parametrize("workload", ["cpu", "io"])
async def test_workers_retire_after_exactly_their_share_of_tasks(start, workload):
    subsystem = yatta.define_subsystem("jobs", jobs, workload=workload)
    runtime = await start(subsystem, io_workers=1, max_tasks_per_worker=10)
    pids = await asyncio.gather(*(runtime.submit(jobs.pid) for _ in range(50)))
    assert [pids.count(pid) for pid in set(pids)] == [10] * 5


async def test_a_disposable_worker_runs_one_task(start):
    once = yatta.define_subsystem("once", jobs, workload="dedicated", max_tasks_per_worker=1)
    runtime = await start(once, cpu_workers=0)
    assert len(set(await asyncio.gather(*(runtime.submit(jobs.pid) for _ in range(5))))) == 5


async def test_a_worker_over_its_memory_limit_retires_between_tasks(start):
    runtime = await start(max_worker_memory_mb=150)
    (first,) = ready_pids(runtime)
    assert await runtime.run(jobs.pid) == await runtime.run(jobs.pid) == first
    hoard, after = runtime.submit(jobs.hoard, 200 * 2**20), runtime.submit(jobs.pid)
    assert await hoard == first
    assert await after != first


async def test_retiring_workers_count_against_their_slots_concurrency(start, door):
    options = {"workload": "dedicated", "concurrency": 2, "max_tasks_per_worker": 2}
    runtime = await start(yatta.define_subsystem("jobs", jobs, **options), cpu_workers=0)
    calls = [runtime.submit(jobs.hold_async, door.path) for _ in range(4)]
    visitors = [await door.arrival(), await door.arrival()]
    await until(lambda: ready_pids(runtime))
    assert runtime.get_metrics().queued == 2
    for _ in calls:
        (visitors.pop() if visitors else await door.arrival()).release()
    assert len(set(await asyncio.gather(*calls))) == 2


async def test_what_a_killed_worker_printed_is_not_lost(start, door, capfd):
    call = (await start()).submit(everyday.print_then_hold, door.path)
    (await door.arrival()).kill()
    with pytest.raises(yatta.WorkerCrashError):
        await call
    assert capfd.readouterr().out == "last words"


async def test_a_worker_is_not_ready_before_it_can_be_signalled(start):
    runtime = await start(preload=["support.slow_fork_server"])
    assert ready_pids(runtime) == {await runtime.run(jobs.pid)}
