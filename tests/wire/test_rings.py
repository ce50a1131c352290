"""The rings carry any stream whole, and a worker that overwrites its own costs no other's calls."""

import asyncio
import os
import socket
from contextlib import ExitStack

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import yatta
from support import jobs
from support.door import until
from wire import forger
from yatta._platform import has_linux_extras
from yatta._wire import ring

linux_only = pytest.mark.skipif(not has_linux_extras(), reason="it looks in /proc")
HALF = ring.FILE_BYTES[0] // 2


@given(st.lists(st.none() | st.integers(0, 3 * HALF), max_size=12), st.randoms())
def test_bytes_arrive_in_order_whatever_their_sizes(steps, random):
    with ExitStack() as stack:
        file = stack.enter_context(ring.create_file())
        one, other = map(stack.enter_context, socket.socketpair())
        writer = ring.RingWriter(file.fileno(), ring.REPLIES, one.fileno())
        reader = ring.RingReader(file.fileno(), ring.REPLIES, other.fileno())
        sent = received = b""
        for size in steps:
            if size is None:
                received += reader.read()
            else:
                sent += (data := (random.randbytes(7) * size)[:size])
                writer.write(data) or writer.flush()
        while not writer.flush():
            received += reader.read()
            assert one.recv(64, socket.MSG_DONTWAIT), "a writer that waits for room is woken"
        assert received + reader.read() == sent


@linux_only
@pytest.mark.parametrize("workload", ["cpu", "io"])
async def test_a_worker_that_overwrites_its_rings_costs_only_its_own_calls(start, door, workload):
    runtime = await start(
        yatta.define_subsystem("forger", "wire.forger", workload=workload),
        yatta.define_subsystem("other", "support.jobs", workload="dedicated"),
        **{"cpu_workers": 0, f"{workload}_workers": 1},
        on_crash="requeue",
        task_timeout_ms=0,
    )
    bystander, visitor = runtime.submit(jobs.hold, door.path), await door.arrival()
    words = [(half + line, half + line + 8) for half in (0, HALF) for line in range(0, 320, 64)]
    for seed in (0, 1):
        for area in [(0, 2 * HALF), (HALF + 320, 2 * HALF), *words]:
            calls = [runtime.submit(forger.echo, n) for n in range(20)]
            calls += [runtime.submit(forger.overwrite_rings, seed, *area)]
            calls += [runtime.submit(forger.echo, n) for n in range(21, 40)]
            outcomes = await asyncio.gather(*calls, return_exceptions=True)
            for number, outcome in enumerate(outcomes):
                assert number in (20, outcome) or isinstance(outcome, yatta.WorkerCrashError)
            assert await runtime.options(retries=2).run(forger.echo, "again") == "again"
    visitor.release()
    assert await bystander == visitor.pid


@linux_only
async def test_a_worker_cannot_shorten_its_rings(start):
    runtime = await start()
    with pytest.raises(PermissionError):
        await runtime.run(forger.truncate_rings)


@linux_only
async def test_the_rings_of_a_dead_worker_are_unmapped_at_once(start):
    def mapped():
        return sum("yatta-rings" in each.path for each in psutil.Process().memory_maps(False))

    runtime, before = await start(), mapped()
    for _ in range(5):
        with pytest.raises(yatta.WorkerCrashError):
            await runtime.run(os._exit, 1)
    await runtime.run(jobs.pid)
    assert mapped() <= before


async def test_polling_stops_when_calls_stop(start):
    runtime = await start()
    for _ in range(2000):
        worker = psutil.Process(await runtime.run(jobs.pid))
    await until(lambda: worker.status() == psutil.STATUS_SLEEPING)
