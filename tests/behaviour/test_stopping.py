"""Deadlines and cancellation. They take one path, and a cancellation can be timed exactly."""

import asyncio
import logging

import pytest

import yatta
from support import jobs
from support.door import is_running, until

LONG_GRACE = {"kill_grace_ms": 60_000}


def mounted(**options):
    return yatta.define_subsystem("jobs", jobs, **options)


async def test_the_nearest_deadline_setting_wins(start, door):
    runtime = await start(mounted(timeout_ms=30), task_timeout_ms=20)
    for caller, function, expected in (
        (runtime, asyncio.run, 20),
        (runtime, jobs.hold, 30),
        (runtime.options(timeout_ms=40), jobs.hold, 40),
    ):
        blocker = runtime.options(timeout_ms=0).submit(jobs.hold, door.path)
        visitor = await door.arrival()
        with pytest.raises(yatta.TaskTimeoutError) as caught:
            await caller.run(function, door.path)
        assert caught.value.timeout_ms == expected
        assert not isinstance(caught.value, TimeoutError)
        visitor.release()
        await blocker


async def test_a_deadline_stops_the_work(each_role, door):
    with pytest.raises(yatta.TaskTimeoutError, match=r"jobs\.spin passed its deadline") as caught:
        await each_role.options(timeout_ms=1000).run(jobs.spin, door.path)
    assert (caught.value.graph_id, caught.value.handler) == ("jobs", "spin")
    assert each_role.get_active_task_count() == 0
    assert await (await door.arrival()).leaves() == b"cleaned up"


@pytest.mark.parametrize("workload", ["cpu", "io"])
@pytest.mark.parametrize("handler", [jobs.spin, jobs.hold_async])
async def test_an_interrupt_keeps_the_warm_worker(start, door, workload, handler):
    runtime = await start(mounted(workload=workload), io_workers=1, **LONG_GRACE)
    await runtime.run(jobs.remember, "model", "warm")
    call, visitor = runtime.submit(handler, door.path), await door.arrival()
    call.cancel()
    await visitor.leaves()
    assert await runtime.run(jobs.look_up, "model") == "warm"


async def test_a_task_that_will_not_stop_has_its_stack_logged(start, door, caplog):
    runtime = await start(kill_grace_ms=50)
    call, visitor = runtime.submit(jobs.stick_in_c, door.path), await door.arrival()
    queued = runtime.submit(jobs.pid)
    call.cancel()
    assert await queued != visitor.pid
    assert "stick_in_c would not stop" in caplog.text


async def test_kill_mode_runs_no_clean_up(start, door):
    runtime = await start(on_timeout="kill")
    call, visitor = runtime.submit(jobs.spin, door.path), await door.arrival()
    call.cancel()
    assert await visitor.leaves() == b""
    assert await runtime.run(jobs.pid) != visitor.pid


async def test_an_abandoned_task_runs_on_in_its_slot(start, door):
    runtime = await start(on_timeout="abandon", kill_grace_ms=0)
    call, visitor = runtime.submit(jobs.hold, door.path), await door.arrival()
    call.cancel()
    with pytest.raises(yatta.TaskTimeoutError) as caught:
        await runtime.options(timeout_ms=100).run(jobs.pid)
    assert not caught.value.started
    visitor.release()
    assert await runtime.run(jobs.echo, "mine") == "mine"


async def test_a_blocked_thread_costs_its_worker_but_no_other_call(start, door):
    runtime = await start(mounted(workload="io", kill_grace_ms=1000), io_workers=1)
    bystander_call, bystander = runtime.submit(jobs.hold_async, door.path), await door.arrival()
    stuck = runtime.submit(jobs.hold_stubbornly, door.path)
    await door.arrival()
    stuck.cancel()
    await until(lambda: any(each.state == "retiring" for each in runtime.get_health().workers))
    assert await runtime.run(jobs.pid) != bystander.pid
    bystander.release()
    assert await bystander_call == bystander.pid
    await until(lambda: not is_running(bystander.pid))


async def test_a_blocked_loop_is_killed_and_the_others_learn_why(start, door):
    runtime = await start(mounted(workload="io", kill_grace_ms=50), io_workers=1)
    bystander = runtime.submit(jobs.hold_async, door.path)
    await door.arrival()
    stuck = runtime.submit(jobs.block_the_loop, door.path)
    await door.arrival()
    stuck.cancel()
    with pytest.raises(yatta.WorkerCrashError, match=r"jobs\.block_the_loop would not stop"):
        await bystander


async def test_the_processes_of_setup_outlive_a_stopped_task(start, door):
    runtime = await start(mounted(setup="start_sleeper"), **LONG_GRACE)
    call, child = runtime.submit(jobs.wait_for_sleeper, door.path), await door.arrival()
    call.cancel()
    assert is_running(await runtime.run(jobs.sleeper_pid))
    assert not is_running(child.pid)


@pytest.mark.parametrize("workload", ["cpu", "io"])
@pytest.mark.parametrize("how", ["progress", "log"])
async def test_a_talkative_handler_is_interrupted(start, door, monkeypatch, workload, how):
    monkeypatch.setattr(logging.getLogger("chatter"), "handlers", [logging.NullHandler()])
    monkeypatch.setattr(logging.getLogger("chatter"), "propagate", False)
    runtime = await start(mounted(workload=workload), io_workers=1, **LONG_GRACE)
    for _ in range(3):
        call = runtime.options(on_progress=lambda *_: None).submit(jobs.chatter, door.path, how)
        visitor = await door.arrival()
        call.cancel()
        assert await visitor.leaves() == b"cleaned up"


async def test_a_crowd_of_stopped_tasks_spares_its_worker(start):
    runtime = await start(mounted(workload="io"), cpu_workers=0, io_workers=1, io_concurrency=501)
    calls = [runtime.submit(jobs.wait_then_tidy_up) for _ in range(500)]
    assert await runtime.run(jobs.look_up, "waiting") == 500
    for call in calls:
        call.cancel()
    while await runtime.run(jobs.look_up, "waiting"):
        pass
    assert [each.restarts for each in runtime.get_metrics().workers] == [0]
