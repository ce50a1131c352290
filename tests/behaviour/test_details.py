"""What the admin port is told: stacks, blame, types of errors and shedding."""

import asyncio
import os
import sys
from bisect import bisect_left

import pytest

import yatta
from support import jobs
from support.door import until
from yatta._core.stats import BOUNDS_S
from yatta._cores import STACKS_VARIABLE
from yatta.runtime._control import BOUNDS_MS, documented, status_of


@pytest.fixture(autouse=True)
def with_an_admin_port(monkeypatch):
    monkeypatch.setenv(STACKS_VARIABLE, "1")


def mounted(workload, **options):
    return yatta.define_subsystem("jobs", "support.jobs", workload=workload, **options)


def details(runtime, function):
    handlers = status_of(runtime).report()["handlers"]
    return documented(next(each for each in handlers if each["handler"] == function.__name__))


def functions(stack):
    return [line.rpartition(" in ")[2] for line in stack.splitlines()]


async def stack_once_it_is(runtime, expected):
    """The handler may still be on its way from the door to its wait."""
    while expected not in map(functions, (await status_of(runtime).live_stacks()).values()):
        assert status_of(runtime).active_handlers(), "its deadline came first"


@pytest.mark.parametrize("workload", ["cpu", "io"])
async def test_a_live_stack_has_only_the_handlers_frames(start, door, workload):
    runtime = await start(mounted(workload), io_workers=1)
    for function, expected in (
        (jobs.hold, ["hold"]),
        (jobs.await_a_task_that_holds, ["hold_async", "await_a_task_that_holds"]),
    ):
        call = runtime.submit(function, door.path)
        visitor = await door.arrival()
        await stack_once_it_is(runtime, expected)
        visitor.release()
        await call
    async with runtime.stream(jobs.yield_after_holding, door.path):
        await door.arrival()
        await stack_once_it_is(runtime, ["hold_async", "yield_after_holding"])


@pytest.mark.skipif(sys.platform != "linux" or "_YATTA_PORTABLE" in os.environ, reason="Linux only")
@pytest.mark.parametrize("workload", ["cpu", "io"])
async def test_code_stuck_in_c_is_found_and_left_alone(start, door, tmp_path, workload):
    runtime = await start(mounted(workload), io_workers=1)
    os.mkfifo(fifo := tmp_path / "fifo")
    call = runtime.submit(jobs.read_in_c_with_the_gil, door.path, fifo)
    await door.arrival()
    for _ in range(2):
        await stack_once_it_is(runtime, ["read_in_c_with_the_gil"])
    fifo.write_bytes(b"x")
    assert await call == 1
    with pytest.raises(yatta.WorkerCrashError) as crash:
        await runtime.run(jobs.segfault)
    assert "read_in_c" not in crash.value.stack


@pytest.mark.parametrize("workload", ["cpu", "io"])
@pytest.mark.parametrize("policy", ["interrupt", "kill", "abandon"])
async def test_a_timeout_records_where_the_handler_was(start, door, workload, policy):
    runtime = await start(mounted(workload, on_timeout=policy), io_workers=1)
    with pytest.raises(yatta.TaskTimeoutError):
        await runtime.options(timeout_ms=500).run(jobs.hold, door.path)
    await until(lambda: details(runtime, jobs.hold)["last_timeout"])
    assert functions(details(runtime, jobs.hold)["last_timeout"]["stack"]) == ["hold"]
    (await door.arrival()).release()


async def test_an_interrupt_adds_no_frames_to_the_stack_of_a_timeout(start, door):
    runtime = await start(mounted("cpu", on_timeout="interrupt"), cpu_workers=1)
    with pytest.raises(yatta.TaskTimeoutError):
        await runtime.options(timeout_ms=500).run(jobs.hold, door.path)
    await runtime.run(jobs.pid)  # the worker has now reported on the call that it stopped
    assert functions(details(runtime, jobs.hold)["last_timeout"]["stack"]) == ["hold"]


async def test_a_crash_is_blamed_on_the_handler_at_fault(start, door):
    runtime = await start(mounted("io"), io_workers=1)
    innocent = [runtime.submit(each, door.path) for each in (jobs.hold, jobs.hold_async)]
    await door.arrival(), await door.arrival()
    await asyncio.gather(*innocent, runtime.run(jobs.segfault), return_exceptions=True)
    lost = [
        details(runtime, f)["workers_killed"] for f in (jobs.hold, jobs.hold_async, jobs.segfault)
    ]
    (incident,) = runtime.get_metrics().incidents
    assert (lost, incident.handler) == ([0, 0, 1], "segfault")
    assert incident.stack.index("in segfault") < incident.stack.index("in hold")


async def test_errors_are_counted_by_type_and_shed_calls_apart(start, door):
    runtime = await start(mounted("cpu", max_queue=1))
    for kind in (KeyError, KeyError, SystemExit):
        await asyncio.gather(runtime.run(jobs.throw, kind, "secret"), return_exceptions=True)
    assert details(runtime, jobs.throw)["exceptions"] == {"KeyError": 2, "SystemExit": 1}
    held = runtime.submit(jobs.hold, door.path)
    await door.arrival()
    expiring = runtime.options(timeout_ms=20).submit(jobs.pid)
    with pytest.raises(yatta.QueueFullError):
        runtime.submit(jobs.pid)
    (pool,) = status_of(runtime).report()["pools"]
    assert (pool["queued"], pool["oldest_queued_ms"] is None) == (1, False)
    assert status_of(runtime).active_handlers() == {"jobs.hold": 1, "jobs.pid": 1}
    await asyncio.gather(expiring, return_exceptions=True)
    assert details(runtime, jobs.pid)["shed"] == 2
    held.cancel()


def test_the_fine_buckets_hold_the_documented_ones_and_are_within_15_percent():
    assert {ms / 1000 for ms in BOUNDS_MS} <= set(BOUNDS_S)
    for seconds in (1e-5 * 1.01**step for step in range(2000)):
        at = bisect_left(BOUNDS_S, seconds)
        assert (BOUNDS_S[at - 1] * BOUNDS_S[at]) ** 0.5 == pytest.approx(seconds, rel=0.15)
