"""Live stacks of a worker whose threads compete for the GIL."""

import asyncio
import os
import sys

import pytest

import yatta
from yatta._cores import STACKS_VARIABLE
from yatta.runtime._control import status_of

CROWD = yatta.define_subsystem("crowd", "observability.crowd", workload="io")


@pytest.fixture
async def runtime(start, monkeypatch):
    monkeypatch.setenv(STACKS_VARIABLE, "1")
    return await start(CROWD, cpu_workers=0, io_workers=1)


def submit(runtime, handler, *args):
    return runtime.submit(yatta.ref("crowd", handler), *args)


async def busy_threads(runtime, door, stop_file, count):
    calls = [submit(runtime, "recurse", door.path, stop_file) for _ in range(count)]
    for visitor in [await door.arrival() for _ in calls]:
        visitor.release()
    return calls


async def test_threads_that_run_python_are_never_dumped(runtime, door, tmp_path):
    """A dump would read frames while they are freed. It also has no suspended coroutine in it."""
    calls = [submit(runtime, "hold_async", door.path)]
    suspended = await door.arrival()
    calls += await busy_threads(runtime, door, tmp_path / "stop", 30)
    answers = []
    while len(answers) < 8:
        if answer := await status_of(runtime).live_stacks():
            answers.append(answer)
    (tmp_path / "stop").touch()
    suspended.release()
    await asyncio.gather(*calls)
    assert all("in hold_async" in str(each) for each in answers)


@pytest.mark.skipif(sys.platform != "linux" or "_YATTA_PORTABLE" in os.environ, reason="Linux only")
async def test_code_stuck_in_c_is_found_while_others_wait_for_the_gil(runtime, door, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    calls = await busy_threads(runtime, door, tmp_path / "stop", 5)
    calls.append(submit(runtime, "read_in_c_with_the_gil", door.path, fifo))
    await door.arrival()
    # The first answers may come before it has entered C.
    found = 0
    while found < 5:
        found += "in read_in_c_with_the_gil" in str(await status_of(runtime).live_stacks())
    (tmp_path / "stop").touch()
    fifo.write_bytes(b"x")
    assert await asyncio.gather(*calls) == [None] * 5 + [1]


async def test_a_garbage_collection_while_stacks_are_taken_harms_no_task(runtime, door):
    calls = [submit(runtime, "hold", door.path) for _ in range(4)]
    visitors = [await door.arrival() for _ in calls]
    await submit(runtime, "litter")
    await status_of(runtime).live_stacks()
    for each in visitors:
        each.release()
    await asyncio.gather(*calls)


async def test_a_garbage_collection_while_a_thread_is_interrupted_harms_no_other(start, door):
    runtime = await start(CROWD, cpu_workers=0, io_workers=1)
    calls = [submit(runtime, "hold", door.path) for _ in range(4)]
    visitors = [await door.arrival() for _ in calls]
    spinning = submit(runtime, "spin", door.path)
    await door.arrival()
    await submit(runtime, "litter")
    spinning.cancel()
    await runtime.execute("crowd", "litter")  # by now the worker has heard of that
    for each in visitors:
        each.release()
    await asyncio.gather(*calls)
