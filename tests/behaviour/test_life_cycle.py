"""Mounting, pausing, draining and shutting down."""

import asyncio

import pytest

import yatta
from support import jobs
from support.door import is_running, ready_pids


def hooked(journal, **options):
    hooks = {"setup": "setup", "teardown": "teardown", "env": {"JOURNAL": str(journal)}}
    return yatta.define_subsystem(
        "model", "support.hooked", workload="dedicated", **hooks | options
    )


@pytest.mark.parametrize("concurrency", [1, 4])
async def test_hooks_run_once_on_each_worker(start, tmp_path, concurrency):
    journal = tmp_path / "journal"
    runtime = await start(hooked(journal, workers=2, concurrency=concurrency), cpu_workers=0)
    assert journal.read_text().split() == ["setup"] * 2
    (model,) = runtime.get_topology().subsystems
    assert (model.role, model.handlers) == ("dedicated", ("crash", "pid"))
    assert model.worker_ids == ("model-1", "model-2")
    await runtime.shutdown()
    assert journal.read_text().split() == ["setup"] * 2 + ["teardown"] * 2


async def test_a_subsystem_can_come_go_and_come_back(start, tmp_path):
    journal, runtime = tmp_path / "journal", await start()
    assert await runtime.register_subsystem(hooked(journal)) == "model"
    with pytest.raises(ValueError, match="already a subsystem named 'model'"):
        await runtime.register_subsystem(hooked(journal))
    worker = await runtime.execute("model", "pid")
    await runtime.unregister_subsystem("model")
    assert not is_running(worker)
    with pytest.raises(yatta.HandlerNotFoundError):
        await runtime.execute("model", "pid")
    await runtime.register_subsystem(hooked(journal))
    assert journal.read_text().split() == ["setup", "teardown", "setup"]


async def test_a_broken_entrypoint_shows_its_traceback_and_harms_nothing(start, tmp_path):
    (tmp_path / "broken.py").write_text("import json\njson.loads('{')\n")
    runtime = await start()
    worker = await runtime.run(jobs.pid)
    with pytest.raises(yatta.MountError, match="JSONDecodeError") as caught:
        await runtime.register_subsystem(yatta.define_subsystem("bad", tmp_path / "broken.py"))
    assert 'broken.py", line 2' in str(caught.value.__cause__.__cause__)
    for entrypoint, cause in (("./nowhere.py", "there is no file"), ("nowhere", "No module")):
        with pytest.raises(yatta.MountError, match=cause):
            await runtime.register_subsystem(yatta.define_subsystem("bad", entrypoint))
    assert await runtime.run(jobs.pid) == worker


async def test_env_is_for_its_own_subsystem_alone(start):
    own = yatta.define_subsystem("own", jobs, workload="dedicated", env={"OMP_NUM_THREADS": "3"})
    runtime = await start(own, yatta.define_subsystem("shared", jobs))
    assert await runtime.execute("own", "getenv", "OPENBLAS_NUM_THREADS") == "3"
    assert await runtime.execute("shared", "getenv", "OPENBLAS_NUM_THREADS") == "1"
    with pytest.raises(ValueError, match="Choose one with ref"):
        runtime.submit(jobs.pid)


async def test_a_pause_refuses_new_calls_and_a_drain_refuses_nothing(start, door):
    runtime = await start()
    call, visitor = runtime.submit(jobs.hold, door.path), await door.arrival()
    runtime.pause_work()
    with pytest.raises(yatta.WorkPausedError):
        runtime.submit(jobs.pid)
    runtime.resume_work()
    assert not await runtime.drain(0)
    assert not await runtime.drain(10)
    drained, late = asyncio.create_task(runtime.drain(60_000)), runtime.submit(jobs.pid)
    visitor.release()
    assert await drained
    assert call.result() == late.result()


async def test_shutdown_rejects_what_is_left_and_ends_a_stuck_worker(start, door):
    runtime = await start(io_workers=1)
    pids = ready_pids(runtime)
    calls = [runtime.submit(jobs.stick_in_c, door.path) for _ in range(2)]
    await door.arrival()
    await asyncio.gather(runtime.shutdown(), runtime.shutdown())
    assert [type(call.exception()) for call in calls] == [yatta.RuntimeClosedError] * 2
    assert not any(map(is_running, pids))
    with pytest.raises(yatta.RuntimeClosedError, match="not running"):
        runtime.submit(jobs.pid)
    await runtime.start()
    assert await runtime.run(jobs.pid) not in pids
