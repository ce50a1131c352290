"""A bad frame of any kind costs at most the worker that sent it."""

import asyncio
from itertools import product

import pytest

import yatta
from support import jobs
from support.door import ready_pids, until
from wire import forger
from yatta._wire import frames

KINDS = sorted(frames.KINDS)
# No call depends on these kinds of frame, so the host just drops a body that it cannot read.
EVENTS = {
    frames.PROGRESS,
    frames.LOG,
    frames.PONG,
    frames.OVER_MEMORY_LIMIT,
    frames.IMPORT_BEGAN,
    frames.IMPORT_ENDED,
    frames.JOB_WAIT,
}


@pytest.fixture(params=["cpu", "io"])
async def runtime(request, start, door):
    """Throughout each test, a task on another worker waits for its result."""
    runtime = await start(
        yatta.define_subsystem("forger", "wire.forger", workload=request.param),
        yatta.define_subsystem("other", "support.jobs", workload="dedicated"),
        **{"cpu_workers": 0, f"{request.param}_workers": 1},
        kill_grace_ms=10,
        task_timeout_ms=0,
    )
    bystander, visitor = runtime.submit(jobs.hold, door.path), await door.arrival()
    yield runtime
    visitor.release()
    assert await bystander == visitor.pid


async def check_one_was_replaced(runtime, before):
    await until(lambda: len(now := ready_pids(runtime)) == 2 and now != before)
    assert len(before - ready_pids(runtime)) == 1
    assert await runtime.run(forger.echo, 1) == 1


async def test_a_broken_frame_costs_one_worker(runtime):
    forges = forger.oversize, forger.garble_header, forger.cut_header, forger.cut_body
    for forge, kind in product([*forges, forger.cut_and_die], KINDS):
        before = ready_pids(runtime)
        with pytest.raises(yatta.WorkerCrashError):
            await runtime.run(forge, kind)
        await check_one_was_replaced(runtime, before)


async def test_a_garbled_body_costs_no_more_than_one_worker(runtime):
    for body, kind in product([forger.NOISE, b""], KINDS):
        before = ready_pids(runtime)
        call = runtime.submit(forger.garble_body, kind, body)
        if kind in EVENTS:
            assert await call == "its own result"
        else:
            with pytest.raises((yatta.WorkerCrashError, yatta.PayloadError)):
                await call
        if kind not in EVENTS or kind == frames.OVER_MEMORY_LIMIT:
            await check_one_was_replaced(runtime, before)
        else:
            assert ready_pids(runtime) == before


async def test_nothing_is_trusted_after_a_garbled_body(runtime):
    for kind in (frames.MOUNTED, frames.MOUNT_FAILED):
        with pytest.raises(yatta.WorkerCrashError):
            await runtime.run(forger.garble_and_answer, kind)


async def test_a_frame_that_never_ends_costs_its_worker_once_the_caller_gives_up(runtime, door):
    for kind in (frames.RESULT, frames.LOG):
        before = ready_pids(runtime)
        call = runtime.submit(forger.cut_and_swallow, kind, door.path)
        (await door.arrival()).release()
        call.cancel()
        await check_one_was_replaced(runtime, before)


async def test_a_garbled_item_ends_only_its_stream(runtime):
    with pytest.raises(yatta.PayloadError, match="An item of"):
        async with runtime.stream(forger.garble_body, frames.ITEM) as items:
            await anext(items)
    assert await runtime.run(forger.echo, 1) == 1


async def test_a_reply_out_of_turn_is_not_given_to_the_call_that_it_names(start):
    runtime = await start(on_crash="requeue")
    forges = [n == 900 for n in range(1000)]  # by then, the worker is prefetching tasks
    calls = [runtime.submit(forger.maybe_answer_for_the_next, each) for each in forges]
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert "forged" not in outcomes
    assert isinstance(outcomes[900], yatta.WorkerCrashError)


async def test_a_garbled_frame_during_a_mount_fails_only_that_mount(start):
    runtime = await start()
    for kind in (frames.MOUNTED, frames.MOUNT_FAILED):
        model = yatta.define_subsystem(
            "model", "wire.forger", workload="dedicated", setup="setup", env={"KIND": str(kind)}
        )
        with pytest.raises(yatta.MountError, match=r"makes no sense|cannot be loaded"):
            await runtime.register_subsystem(model)
    assert await runtime.run(jobs.echo, 1) == 1
