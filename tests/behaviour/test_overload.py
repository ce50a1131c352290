"""Bounds, priorities and the hard memory limit, with real workers."""

import asyncio
import functools
import operator
import weakref

import pytest

import yatta
from support import jobs
from support.door import until
from yatta import _cores, _platform


def mounted(**options):
    return yatta.define_subsystem("jobs", jobs, **options)


async def test_a_call_that_waits_too_long_never_runs(start, door):
    runtime = await start(queue_timeout_ms=20)
    running = runtime.options(queue_timeout_ms=0).submit(jobs.hold, door.path)
    visitor = await door.arrival()
    async with runtime.map(abs, [-1]) as exempt:
        with pytest.raises(yatta.QueueFullError, match="queue_timeout_ms"):
            await runtime.submit(jobs.remember, "ran", True)
        visitor.release()
        assert [each async for each in exempt] == [1]
    assert await running == visitor.pid
    assert await runtime.options(queue_timeout_ms=0).run(jobs.look_up, "ran") is None


async def test_priority_comes_from_the_call_or_its_subsystem(start, door):
    runtime = await start(mounted(priority=10))
    runtime.submit(jobs.hold, door.path)
    visitor, order = await door.arrival(), []
    calls = [
        runtime.options(priority=-100).submit(jobs.echo, "last"),
        runtime.submit(str, "plain"),
        runtime.submit(jobs.echo, "subsystem"),
        runtime.options(priority=100).submit(str, "first"),
    ]
    for call in calls:
        call.add_done_callback(lambda call: order.append(call.result()))
    visitor.release()
    await asyncio.wait(calls)
    assert order == ["first", "subsystem", "plain", "last"]


async def test_waiting_arguments_are_bounded_and_a_full_queue_pickles_nothing(start, door):
    runtime = await start(mounted(max_queue=3), max_queue_mb=2.5)
    runtime.submit(jobs.hold, door.path)
    visitor = await door.arrival()
    calls = [runtime.submit(jobs.echo, bytes(2**20)) for _ in range(2)]
    with pytest.raises(yatta.QueueFullError, match="max_queue_mb"):
        runtime.submit(jobs.echo, bytes(2**20))
    calls.append(runtime.submit(jobs.echo, 1))
    with pytest.raises(yatta.QueueFullError, match="subsystem's max_queue"):
        runtime.submit(jobs.echo, jobs.make_lock())
    visitor.release()
    await asyncio.gather(*calls)
    assert len(await runtime.run(jobs.echo, bytes(3 * 2**20))) == 3 * 2**20


async def test_by_default_waiting_arguments_get_half_of_the_memory(start, door, monkeypatch):
    monkeypatch.setattr(_cores, "usable_memory_bytes", lambda: 400 * 2**20)
    runtime = await start(mounted())
    runtime.submit(jobs.hold, door.path)
    visitor = await door.arrival()
    large = bytes(90 * 2**20)
    calls = [runtime.submit(len, large) for _ in range(2)]
    with pytest.raises(yatta.QueueFullError, match=r"pass 200 MB.*max_queue_mb"):
        runtime.submit(len, large)
    with pytest.raises(yatta.QueueFullError, match="max_queue_mb"):
        await asyncio.to_thread(runtime.blocking.submit, len, large)
    visitor.release()
    assert await asyncio.gather(*calls) == [len(large)] * 2


async def test_a_call_that_waits_keeps_only_the_pickle_of_its_arguments(start, door):
    runtime = await start(mounted())
    runtime.submit(jobs.hold, door.path)
    visitor = await door.arrival()
    call = asyncio.create_task(runtime.run(len, argument := {1, 2}))
    argument = weakref.ref(argument)
    await asyncio.sleep(0)
    assert argument() is None
    visitor.release()
    assert await call == 2


@pytest.mark.parametrize("bound", [{"max_queue": 2}, {"max_queue_mb": 0.0001}])
async def test_maps_wait_for_room(start, bound):
    runtime = await start(**bound)

    async def total():
        async with runtime.map(abs, range(200)) as results:
            return sum([each async for each in results])

    assert await asyncio.gather(total(), total(), total()) == [sum(range(200))] * 3
    assert not any(each.outcomes["refused"] for each in runtime.get_metrics().handlers)


@pytest.mark.parametrize(
    ("workload", "how"), [("cpu", "self"), ("io", "self"), ("dedicated", "child")]
)
async def test_a_worker_past_its_hard_limit_is_killed_and_the_queue_waits(start, workload, how):
    if how == "child" and not _platform.has_proc():
        pytest.skip("only Linux finds a child that has left the group")
    counts = {f"{kind}_workers": int(kind == workload) for kind in ("cpu", "io")}
    runtime = await start(
        mounted(workload=workload), io_concurrency=1, hard_memory_limit_mb=100, **counts
    )
    greedy, behind = runtime.submit(jobs.allocate_for_ever, how), runtime.submit(jobs.echo, 1)
    with pytest.raises(yatta.MemoryLimitError, match="hard_memory_limit_mb is 100") as caught:
        await greedy
    assert isinstance(caught.value, yatta.WorkerCrashError)
    assert caught.value.used_mb > caught.value.limit_mb == 100
    assert await behind == 1


async def test_a_setup_past_the_hard_limit_fails_its_mount_but_a_preload_is_free(start):
    runtime = await start(preload=["support.heavy"], hard_memory_limit_mb=60)
    greedy = mounted(workload="dedicated", setup="hoard_100_mb")
    with pytest.raises(yatta.MountError, match="hard_memory_limit_mb is 60"):
        await runtime.register_subsystem(greedy)
    await runtime.register_subsystem(
        mounted(workload="dedicated", setup="hoard_100_mb", hard_memory_limit_mb=140)
    )
    assert await runtime.run(jobs.echo, 1) == 1


@pytest.mark.parametrize(
    "option",
    [{"order": "lifo"}, {"max_queue_mb": 0}, {"queue_timeout_ms": -1}, {"hard_memory_limit_mb": 0}],
)
def test_a_wrong_option_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        yatta.create_runtime(**option)
    with pytest.raises(ValueError, match="priority must be from -100 to 100"):
        yatta.create_runtime().options(priority=101)


async def test_a_burst_that_workers_can_take_and_a_whole_broadcast_are_admitted(start, door):
    runtime = await start(
        mounted(workload="io", max_queue=2), cpu_workers=3, io_workers=1, max_queue=2
    )
    assert await asyncio.gather(*(runtime.submit(jobs.echo, n) for n in range(50))) == [*range(50)]
    for _ in range(3):
        runtime.submit(functools.partial(operator.call, jobs.hold), door.path)
    visitors = [await door.arrival() for _ in range(3)]
    everywhere = asyncio.create_task(runtime.broadcast(abs, -1))
    await until(lambda: runtime.get_metrics().queued or everywhere.done())
    for visitor in visitors:
        visitor.release()
    assert await everywhere == [1] * 3
