"""A worker that loses a request or a reply, as it may when memory runs out, must exit."""

import pytest

import yatta
from wire import forger


@pytest.fixture(params=["cpu", "io"])
async def runtime(request, start):
    subsystem = yatta.define_subsystem("forger", "wire.forger", workload=request.param)
    counts = {"cpu_workers": 0, f"{request.param}_workers": 1}
    return await start(subsystem, **counts)


async def test_a_lost_request_costs_the_worker_and_not_the_call(runtime):
    pid = await runtime.run(forger.lose_the_next_request)
    assert await runtime.options(retries=1).run(forger.pid) != pid


async def test_a_lost_reply_is_a_crash(runtime):
    with pytest.raises(yatta.WorkerCrashError):
        await runtime.run(forger.lose_the_reply)


@pytest.mark.parametrize("items", [forger.lose_credit, forger.lose_credit_async])
async def test_lost_credit_ends_the_stream_and_its_worker(runtime, items):
    pid = await runtime.run(forger.pid)
    with pytest.raises((yatta.WorkerCrashError, MemoryError, RuntimeError)):
        await read_all(runtime.stream(items))
    assert await runtime.options(retries=1).run(forger.pid) != pid


async def read_all(stream):
    async with stream as items:
        async for _ in items:
            pass
