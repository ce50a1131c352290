"""The signal that stops a task on a one-task worker reaches that task, and nothing else."""

import operator
import os
import resource

import pytest

from support import jobs
from support.door import is_running


async def test_an_interrupt_that_is_missed_is_sent_again(start, door, tmp_path):
    runtime = await start(kill_grace_ms=60_000)
    os.mkfifo(fifo := tmp_path / "fifo")
    call = runtime.submit(jobs.miss_a_signal, door.path, fifo)
    visitor = await door.arrival()
    call.cancel()
    assert fifo.read_text() == "missed"  # blocks the loop, or the two signals could merge into one
    assert await runtime.run(jobs.pid) == visitor.pid


async def test_an_interrupt_that_is_heard_is_not_sent_again(start, door):
    runtime = await start(kill_grace_ms=60_000)
    call = runtime.submit(jobs.clean_up_in_c, door.path)
    await door.arrival()
    call.cancel()
    assert await runtime.run(jobs.look_up, "usleep") == 0


@pytest.mark.parametrize("clean_up_us", [0, 300_000])
async def test_leaving_a_stream_disturbs_neither_its_finally_nor_the_next_task(
    start, door, clean_up_us
):
    runtime = await start(kill_grace_ms=60_000)
    async with runtime.stream(jobs.wait_at_a_yield, door.path, clean_up_us):
        await door.arrival()
        following = runtime.submit(jobs.sleep_in_c, 50_000)
    assert await following == 0
    assert await runtime.run(jobs.look_up, "usleep") == 0


async def test_a_generator_that_closes_before_its_interrupt_still_loses_its_child(start, door):
    runtime = await start(kill_grace_ms=60_000)
    worker = await runtime.run(jobs.pid)
    async with runtime.stream(jobs.close_before_hearing, door.path):
        child = await door.arrival()
    assert await runtime.run(jobs.pid) == worker
    assert not is_running(child.pid)


async def test_a_worker_that_may_write_no_file_is_still_interrupted(start, door):
    runtime = await start(kill_grace_ms=60_000)
    await runtime.run(resource.setrlimit, resource.RLIMIT_FSIZE, (0, 0))
    call = runtime.submit(operator.call, jobs.hold_async, door.path)  # in the cpu-pool
    visitor = await door.arrival()
    call.cancel()
    assert await runtime.run(jobs.pid) == visitor.pid
