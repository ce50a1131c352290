"""What a call returns and raises, in every role."""

import asyncio
import functools
import math
import pickle
import threading

import pytest

import yatta
from support import jobs


async def test_every_way_to_call(each_role):
    assert await each_role.execute("jobs", "echo", value=1) == 1
    assert await each_role.execute("jobs", "echo_async", 2) == 2
    assert await each_role.run(jobs.echo, 3) == 3
    assert await each_role.submit(yatta.ref("jobs", "echo"), 4) == 4
    assert await each_role.run(functools.partial(jobs.echo_async, 5)) == 5
    assert await each_role.options(timeout_ms=0).run(jobs.echo, 6) == 6


async def test_a_burst_keeps_each_result_with_its_call(each_role):
    calls = [each_role.submit(jobs.echo, n) for n in range(2000)]
    assert each_role.get_active_task_count() == 2000
    assert await asyncio.gather(*calls) == list(range(2000))
    assert each_role.get_active_task_count() == 0


async def test_an_exception_keeps_its_type_and_traceback(each_role):
    with pytest.raises(KeyError, match="gone") as caught:
        await each_role.run(jobs.throw, KeyError, "gone")
    assert "in throw" in str(caught.value.__cause__)


async def test_an_exception_that_is_unsafe_to_raise_is_a_remote_error(each_role):
    worker = await each_role.run(jobs.pid)
    for kind in (SystemExit, KeyboardInterrupt, StopIteration, asyncio.CancelledError):
        with pytest.raises(yatta.RemoteError) as caught:
            await each_role.run(jobs.throw, kind, "why")
        assert caught.value.type_name.endswith(kind.__name__)
        assert caught.value.message == "why"
    assert await each_role.run(jobs.pid) == worker


async def test_a_value_that_cannot_cross_is_named(each_role):
    with pytest.raises(yatta.PayloadError, match=r"Argument 'value' \(lock\) of jobs.echo"):
        each_role.submit(jobs.echo, value=threading.Lock())
    with pytest.raises(yatta.PayloadError, match="unpickled in the worker"):
        await each_role.run(jobs.echo, jobs.Unloadable())
    with pytest.raises(yatta.PayloadError, match=r"result of jobs\.make_unloadable"):
        await each_role.run(jobs.make_unloadable)
    assert await each_role.run(jobs.echo, "unharmed") == "unharmed"


async def test_only_the_modules_own_public_functions_are_handlers(each_role):
    for name in ("basename", "_knock", "state", "missing"):
        with pytest.raises(yatta.HandlerNotFoundError, match=r"Its handlers are: .*echo"):
            await each_role.execute("jobs", name)
    with pytest.raises(yatta.HandlerNotFoundError, match="Those registered are: jobs"):
        await each_role.execute("job", "echo")


async def test_a_function_of_the_default_subsystem_goes_to_the_pool_that_suits_it(start, door):
    runtime = await start(io_workers=1)
    roles = {each.pid: each.role for each in runtime.get_health().workers}
    assert await runtime.run(math.factorial, 5) == 120
    assert roles[await runtime.run(jobs.pid)] == "cpu-pool"
    call, visitor = runtime.submit(jobs.hold_async, door.path), await door.arrival()
    visitor.release()
    assert roles[await call] == "io-pool"


async def test_an_io_worker_runs_many_tasks_at_once(start, door):
    runtime = await start(yatta.define_subsystem("jobs", jobs, workload="io"), io_workers=1)
    calls = [runtime.submit(each, door.path) for each in (jobs.hold, jobs.hold_async) * 10]
    for visitor in [await door.arrival() for _ in calls]:
        visitor.release()
    assert len(set(await asyncio.gather(*calls))) == 1


async def test_max_concurrency_leaves_a_worker_for_others(start, door):
    runtime = await start(yatta.define_subsystem("jobs", jobs, max_concurrency=1), cpu_workers=2)
    calls = [runtime.submit(jobs.hold, door.path) for _ in range(2)]
    first = await door.arrival()
    assert await runtime.run(abs, -1) == 1
    assert door.visits == 1
    first.release()
    (await door.arrival()).release()
    await asyncio.gather(*calls)


async def test_the_limits_refuse_at_once(start, door):
    runtime = await start(max_queue=1, max_payload_bytes=1000)
    for value in (bytes(2000), "é" * 600, 1 << 9000, [0] * 1000):
        with pytest.raises(yatta.PayloadError, match="max_payload_bytes is 1000"):
            runtime.submit(jobs.echo, value)
    with pytest.raises(yatta.PayloadError, match=r"result of make_bytes.*max_payload_bytes"):
        await runtime.run(jobs.make_bytes, 2000)
    running, visitor = runtime.submit(jobs.hold, door.path), await door.arrival()
    queued = runtime.submit(jobs.pid)
    with pytest.raises(yatta.QueueFullError, match="max_queue"):
        runtime.submit(jobs.pid)
    visitor.release()
    assert await running == await queued


async def test_errors_survive_pickling(start):
    with pytest.raises(yatta.WorkerCrashError) as caught:
        await (await start()).run(jobs.leave, 3)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (yatta.WorkerCrashError, str(caught.value))
    assert (copy.exit_code, copy.worker_id) == (3, "cpu-1")
