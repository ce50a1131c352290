"""What one task must not leave for the next, and what must not cross at all."""

import gc
import io
import multiprocessing
import tempfile
from typing import NamedTuple

import pytest

import yatta
from support import jobs, tenants

ROLES = ["cpu", "io"]


class Device:
    def __init__(self, descriptor):
        self.handles = {"main": descriptor}

    def fileno(self):
        return self.handles["main"]


class Port(NamedTuple):
    number: int

    def fileno(self):
        return self.number


async def test_a_descriptor_never_crosses_as_a_number(start):
    runtime = await start()
    ours, theirs = multiprocessing.Pipe()
    with ours, theirs:
        for value in (
            theirs,
            {"ends": [theirs]},
            (bytes(10**6), theirs),
            Device(ours.fileno()),
            Port(ours.fileno()),
        ):
            with pytest.raises(yatta.PayloadError, match="holds the file descriptor"):
                await runtime.run(jobs.echo, value)
    with pytest.raises(yatta.PayloadError, match="holds the file descriptor"):
        await runtime.run(jobs.make_pipe)
    assert (await runtime.run(jobs.echo, ours)).closed
    assert (await runtime.run(jobs.echo, io.BytesIO(b"kept"))).read() == b"kept"
    with tempfile.SpooledTemporaryFile() as spooled:
        spooled.write(b"kept")
        with await runtime.run(jobs.echo, spooled) as copy:
            assert copy.tell() == 4


@pytest.mark.parametrize("workload", ROLES)
@pytest.mark.parametrize("setup", ["setup", "setup_async"])
async def test_a_task_sees_the_variables_of_setup_and_of_no_other_task(start, workload, setup):
    subsystem = yatta.define_subsystem("tenants", tenants, workload=workload, setup=setup)
    runtime = await start(
        subsystem, cpu_workers=int(workload == "cpu"), io_workers=int(workload == "io")
    )
    for caller in (runtime, runtime.options(on_progress=print)):
        for handler in (tenants.enter, tenants.enter_async) * 2:
            assert await caller.run(handler, "acme") == (None, "north")
    assert await runtime.execute("tenants", "double", 21) == 42


async def test_failed_io_tasks_keep_no_arguments(start):
    subsystem = yatta.define_subsystem("tenants", tenants, workload="io", setup="setup")
    runtime = await start(subsystem, cpu_workers=0, io_workers=1)
    for handler in (tenants.reject, tenants.reject_async) * 5:
        with pytest.raises(ValueError, match="not an image"):
            await runtime.run(handler, tenants.Upload())
    assert await runtime.run(tenants.count_uploads) == 0


async def test_a_dropped_stream_or_map_frees_its_worker(start, door):
    runtime = await start()
    items = await runtime.stream(range, 10**12).__aenter__()
    assert await anext(items) == 0
    del items
    results = await runtime.map(jobs.spin, [door.path]).__aenter__()
    visitor = await door.arrival()
    del results
    gc.collect()
    assert await visitor.leaves() == b"cleaned up"


@pytest.mark.parametrize(("io_workers", "pool"), [(0, "cpu-pool"), (1, "io-pool")])
async def test_an_async_generator_goes_to_the_io_pool_if_there_is_one(start, io_workers, pool):
    runtime = await start(io_workers=io_workers)
    async with runtime.stream(jobs.name_pool) as items:
        assert [item async for item in items] == [pool]


async def test_a_handler_that_calls_a_runtime_is_told_what_to_do(start):
    runtime = await start()
    with pytest.raises(yatta.RuntimeClosedError, match="Call the other function directly"):
        await runtime.run(jobs.call_a_runtime)
