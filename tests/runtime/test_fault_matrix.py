"""The fourteen faults of docs/reference/faults.md, on asyncio's loop and on uvloop."""

import asyncio
import os
import signal

import psutil
import pytest

import yatta
from support import jobs
from support.door import is_running, ready_pids, until
from support.scripts import output_of, running_script

HOST = """
    import asyncio, signal, sys, uvloop, yatta
    from support import jobs

    async def main(handler, door):
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, print, "interrupted")
        async with yatta.create_runtime(cpu_workers=2) as runtime:
            calls = [runtime.submit(getattr(jobs, handler), door) for _ in range(2)]
            print(len(await asyncio.gather(*calls)), "finished")

    (uvloop.run if sys.argv[1] == "True" else asyncio.run)(main(*sys.argv[2:]))
"""


@pytest.fixture(params=["asyncio", "uvloop"])
def anyio_backend(request):
    return "asyncio", {"use_uvloop": request.param == "uvloop"}


@pytest.fixture
def host(anyio_backend, tmp_path, door):
    on_uvloop = str(anyio_backend[1]["use_uvloop"])
    return lambda handler: running_script(tmp_path, HOST, on_uvloop, handler, door.path)


async def test_01_a_killed_worker_fails_its_caller(start, door):
    call = (await start()).submit(jobs.hold, door.path)
    visitor = await door.arrival()
    visitor.kill()
    with pytest.raises(yatta.WorkerCrashError, match="SIGKILL while running hold") as caught:
        await call
    error = caught.value
    assert (error.worker_id, error.role, error.pid) == ("cpu-1", "cpu-pool", visitor.pid)
    assert (error.signal, error.exit_code, error.started) == (signal.SIGKILL, None, True)


async def test_02_the_other_workers_task_finishes(start, door):
    runtime = await start(cpu_workers=2)
    survivor_call, survivor = runtime.submit(jobs.hold, door.path), await door.arrival()
    victim_call, victim = runtime.submit(jobs.hold, door.path), await door.arrival()
    victim.kill()
    with pytest.raises(yatta.WorkerCrashError):
        await victim_call
    survivor.release()
    assert await survivor_call == survivor.pid


async def test_03_the_pool_returns_to_full_size(start, door):
    runtime = await start(cpu_workers=2)
    with pytest.raises(yatta.WorkerCrashError):
        await runtime.run(jobs.segfault)
    calls = [runtime.submit(jobs.hold, door.path) for _ in range(2)]
    visitors = [await door.arrival() for _ in calls]
    for visitor in visitors:
        visitor.release()
    assert set(await asyncio.gather(*calls)) == ready_pids(runtime)
    assert len(runtime.get_health().workers) == len(ready_pids(runtime)) == 2


@pytest.mark.parametrize("handler", [jobs.spin, jobs.stick_in_c], ids=["04_python", "05_c"])
async def test_endless_work_frees_its_core(start, door, handler):
    runtime = await start(task_timeout_ms=1000, kill_grace_ms=100)
    with pytest.raises(yatta.TaskTimeoutError) as caught:
        await runtime.run(handler, door.path)
    assert caught.value.started
    await (await door.arrival()).leaves()
    assert await runtime.options(timeout_ms=0).run(jobs.echo, 1) == 1


async def test_06_a_deadline_passes_in_the_queue(start, door):
    runtime = await start()
    blocker, visitor = runtime.submit(jobs.hold, door.path), await door.arrival()
    with pytest.raises(yatta.TaskTimeoutError) as caught:
        await runtime.options(timeout_ms=20).run(jobs.remember, "ran", True)
    assert not caught.value.started
    visitor.release()
    await blocker
    assert await runtime.run(jobs.look_up, "ran") is None


async def test_07_an_exception_with_two_arguments(start):
    runtime = await start()
    worker = await runtime.run(jobs.pid)
    with pytest.raises(jobs.TwoPartError, match=r"^402: pay up$") as caught:
        await runtime.run(jobs.throw, jobs.TwoPartError, 402, "pay up")
    assert caught.value.code == 402
    assert await runtime.run(jobs.pid) == worker


async def test_08_a_result_that_cannot_be_pickled(start):
    runtime = await start()
    before, bad, after = map(runtime.submit, (jobs.pid, jobs.make_lock, jobs.pid))
    with pytest.raises(yatta.PayloadError, match=r"result of make_lock \(lock\)"):
        await bad
    assert await before == await after


async def test_09_a_killed_host_leaves_no_orphan(host, door):
    async with host("stick_in_c") as process:
        await door.arrival(), await door.arrival()
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    assert len(family) >= 4
    assert psutil.wait_procs(family, timeout=2)[1] == []


async def test_10_sigint_to_the_group_lets_tasks_finish(host, door):
    async with host("hold") as process:
        visitors = [await door.arrival(), await door.arrival()]
        os.killpg(process.pid, signal.SIGINT)
        for relative in psutil.Process(process.pid).children(recursive=True):
            relative.send_signal(signal.SIGINT)
            relative.send_signal(signal.SIGTERM)
        for visitor in visitors:
            visitor.release()
        assert sorted((await output_of(process)).splitlines()) == ["2 finished", "interrupted"]


async def test_11_a_worker_dies_while_writing_a_large_result(start, door):
    runtime = await start()
    call = runtime.submit(jobs.flood, door.path)
    (await door.arrival()).kill()
    with pytest.raises(yatta.WorkerCrashError):
        await call
    assert await runtime.run(jobs.echo, 1) == 1


async def test_12_a_stopped_tasks_child_goes_with_it(start, door):
    runtime = await start(task_timeout_ms=1000)
    with pytest.raises(yatta.TaskTimeoutError):
        await runtime.run(jobs.wait_for_sleeper, door.path)
    child = await door.arrival()
    await runtime.options(timeout_ms=0).run(jobs.pid)
    await until(lambda: not is_running(child.pid))


async def test_13_cancelling_stops_the_work(start, door):
    runtime = await start(kill_grace_ms=60_000)
    caller = asyncio.create_task(runtime.run(jobs.spin, door.path))
    visitor = await door.arrival()
    caller.cancel()
    await visitor.leaves()
    assert await runtime.run(jobs.pid) == visitor.pid


async def test_14_a_setup_that_always_fails(start, tmp_path):
    journal = tmp_path / "journal"
    journal.with_suffix(".broken").touch()
    model = yatta.define_subsystem(
        "model",
        "support.hooked",
        workload="dedicated",
        setup="setup",
        env={"JOURNAL": str(journal)},
    )
    with pytest.raises(yatta.MountError, match="the model store is down") as caught:
        await start(model)
    assert "in setup" in str(caught.value.__cause__.__cause__)
    assert journal.read_text() == "setup\n"
