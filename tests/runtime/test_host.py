"""The runtime inside the program that hosts it: loops, threads, scripts and exit."""

import asyncio
import os
import signal
import subprocess
import sys

import psutil
import pytest
import uvloop

import yatta
from support import jobs
from support.door import until
from support.scripts import run_script


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: yatta.create_runtime(workers=2), "no option 'workers'. It takes: .*cpu_workers"),
        (lambda: yatta.create_runtime(on_timeout="stop"), "on_timeout must be one of 'interrupt'"),
        (lambda: yatta.create_runtime(cpu_workers=-1), "cpu_workers must be 0 or more"),
        (lambda: yatta.create_runtime(task_timeout_ms="5s"), "task_timeout_ms must be a number"),
        (lambda: yatta.create_runtime(preload="numpy"), "preload must be a list"),
        (lambda: yatta.create_runtime().options(timeout_ms=float("nan")), "timeout_ms must be"),
        (lambda: yatta.define_subsystem("a", "b", workload="gpu"), "workload must be one of"),
        (lambda: yatta.define_subsystem("a", "b", env={"A": "1"}), 'needs workload="dedicated"'),
        (
            lambda: yatta.create_runtime(subsystems=[yatta.define_subsystem("a", "b")] * 2),
            "already a subsystem named 'a'",
        ),
    ],
)
def test_a_wrong_option_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_runtime_starts_again_on_another_loop():
    runtime = yatta.create_runtime(cpu_workers=1, io_workers=0)
    with pytest.raises(yatta.RuntimeClosedError, match=r"runtime\.start"):
        runtime.submit(jobs.pid)

    async def use():
        async with runtime:
            return await runtime.run(jobs.pid)

    assert asyncio.run(use()) != uvloop.run(use())


async def test_a_call_from_another_thread_or_loop_is_refused(start):
    runtime = await start()
    for attempt in (lambda: runtime.submit(jobs.pid), lambda: asyncio.run(runtime.run(jobs.pid))):
        with pytest.raises(RuntimeError, match="run_coroutine_threadsafe"):
            await asyncio.to_thread(attempt)
    assert runtime.get_active_task_count() == 0


async def test_start_and_shutdown_can_be_cancelled_at_any_turn_of_the_loop():
    runtime = yatta.create_runtime(cpu_workers=1, io_workers=0)
    for step, turns in ((step, n) for n in range(4) for step in (runtime.start, runtime.shutdown)):
        attempt = asyncio.create_task(step())
        for _ in range(turns):
            await asyncio.sleep(0)
        attempt.cancel()
        await asyncio.wait([attempt])
        await asyncio.gather(runtime.start(), runtime.start())
        assert len(runtime.get_health().workers) == 1
        if step == runtime.shutdown:
            await runtime.shutdown()


async def test_a_worker_sees_the_host_as_it_was_at_the_start(start, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FLAVOUR", "early")
    runtime = await start()
    monkeypatch.chdir("/")
    monkeypatch.setenv("FLAVOUR", "late")
    with pytest.raises(yatta.WorkerCrashError):
        await runtime.run(jobs.leave, 0)
    assert await runtime.run(jobs.getenv, "FLAVOUR") == "early"
    assert await runtime.run(os.getcwd) == str(tmp_path)
    assert await runtime.run(os.read, 0, 1) == b""


async def test_programs_that_handlers_start_heed_sigterm(start):
    runtime = await start()
    assert await runtime.run(subprocess.call, ["sh", "-c", "kill $$; sleep 5"]) == -signal.SIGTERM


async def test_the_host_keeps_its_signal_handlers_and_its_own_children(start):
    handlers = [signal.getsignal(each) for each in (signal.SIGCHLD, signal.SIGTERM)]
    with subprocess.Popen([sys.executable, "-c", "exit(7)"]) as child:
        runtime = await start()
        await until(lambda: psutil.Process(child.pid).status() == psutil.STATUS_ZOMBIE)
        await runtime.shutdown()
    assert child.returncode == 7
    assert handlers == [signal.getsignal(each) for each in (signal.SIGCHLD, signal.SIGTERM)]


SCRIPT = """
    import asyncio, dataclasses, yatta

    @dataclasses.dataclass
    class Point:
        x: int

    def shift(point):
        return Point(point.x + 1)

    async def main():
        async with yatta.create_runtime(cpu_workers=1, io_workers=0) as runtime:
            print(await runtime.run(abs, -1))
            print(await runtime.run(shift, Point(1)) == Point(2))

    if {guard}:
        asyncio.run(main())
"""


def test_a_guarded_script_can_send_its_own_functions_and_classes(tmp_path):
    result = run_script(tmp_path, SCRIPT.format(guard='__name__ == "__main__"'))
    assert (result.stdout, result.stderr) == ("1\nTrue\n", "")


def test_a_missing_guard_is_explained(tmp_path):
    result = run_script(tmp_path, SCRIPT.format(guard=True))
    assert result.stdout == "1\n"
    assert 'belongs under `if __name__ == "__main__":`' in result.stderr


def test_a_runtime_that_was_never_shut_down_does_not_block_exit(tmp_path):
    source = """
        import asyncio, time, yatta

        async def main():
            runtime = yatta.create_runtime()
            await runtime.start()
            runtime.submit(time.sleep, 600)

        asyncio.run(main())
    """
    result = run_script(tmp_path, source)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
