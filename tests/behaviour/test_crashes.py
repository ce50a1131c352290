"""Supervision, with real deaths."""

import asyncio
import signal

import pytest

import yatta
from support import jobs
from support.door import until


async def test_a_segfault_names_the_signal_the_handler_and_the_line(each_role):
    with pytest.raises(yatta.WorkerCrashError, match=r"SIGSEGV while running jobs\.segf") as caught:
        await each_role.run(jobs.segfault)
    assert caught.value.signal == signal.SIGSEGV
    assert "in segfault" in caught.value.stack
    assert each_role.get_health().ready
    assert await each_role.execute("jobs", "echo", 1) == 1


async def test_a_lone_worker_takes_its_queue_with_it(start, door):
    runtime = await start()
    running, visitor = runtime.submit(jobs.hold, door.path), await door.arrival()
    queued = runtime.submit(jobs.pid)
    visitor.kill()
    errors = await asyncio.gather(running, queued, return_exceptions=True)
    assert [(type(each), each.started) for each in errors] == [
        (yatta.WorkerCrashError, True),
        (yatta.WorkerCrashError, False),
    ]


async def test_a_cascade_fails_only_the_poison_task_under_requeue(start):
    runtime = await start(on_crash="requeue", cpu_workers=2)
    calls = [runtime.submit(jobs.leave if n % 100 == 50 else jobs.echo, n) for n in range(600)]
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    failed = {n for n, each in enumerate(outcomes) if isinstance(each, yatta.WorkerCrashError)}
    assert failed == set(range(50, 600, 100))
    assert all(outcomes[n] == n for n in set(range(600)) - failed)


async def test_retries_run_a_task_again_but_only_so_often(start, door):
    runtime = await start()
    call = runtime.options(retries=2).submit(jobs.hold, door.path)
    for _ in range(3):
        (await door.arrival()).kill()
    with pytest.raises(yatta.WorkerCrashError):
        await call
    await runtime.run(jobs.pid)
    assert door.visits == 3


async def test_failed_starts_fail_calls_fast_until_one_succeeds(start, tmp_path):
    journal, broken = tmp_path / "journal", tmp_path / "journal.broken"
    model = yatta.define_subsystem(
        "model",
        "support.hooked",
        workload="dedicated",
        setup="setup",
        env={"JOURNAL": str(journal)},
    )
    runtime = await start(model, cpu_workers=0)
    broken.touch()
    with pytest.raises(yatta.WorkerCrashError):
        await runtime.execute("model", "crash")
    with pytest.raises(yatta.MountError, match="the model store is down"):
        await runtime.execute("model", "pid")
    assert runtime.get_health().reason == "no worker can be started for model"
    broken.unlink()
    await until(lambda: runtime.get_health().ready)
    assert await runtime.execute("model", "pid")
