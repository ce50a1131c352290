"""Handlers in the test's own process, and coverage of those that are not."""

import asyncio
import json
import os
import subprocess
import sys

import psutil
import pytest

import yatta
from support import everyday, jobs
from support.scripts import write


def hooked(**options):
    return yatta.define_subsystem(
        "model", "support.hooked", setup="setup", teardown="teardown", **options
    )


@pytest.mark.parametrize("workload", ["cpu", "io", "dedicated"])
async def test_a_runtime_that_starts_inline_sees_patches_and_starts_no_process(
    workload, monkeypatch
):
    subsystem = yatta.define_subsystem("jobs", everyday, workload=workload, timeout_ms=1)
    runtime = yatta.create_runtime(subsystems=[subsystem])
    stops, elders = [], psutil.Process().children()
    monkeypatch.setattr(sys, "breakpointhook", lambda: stops.append("here"))
    with yatta.testing.inline(runtime):
        async with runtime:
            await runtime.run(breakpoint)
            assert await runtime.broadcast(everyday.pid_for, 0) == [os.getpid()]
            assert (await runtime.execute("jobs", "introspect"))[-1] is None
            async with runtime.stream(everyday.numbers, 3) as items:
                assert [item async for item in items] == [0, 1, 2]
            assert psutil.Process().children() == elders
    assert stops == ["here"]


async def test_values_still_make_the_round_trip(start):
    runtime, value = await start(), [1]
    with yatta.testing.inline(runtime):
        echoed = await runtime.run(jobs.echo, value)
        assert (echoed, echoed is value) == (value, False)
        with pytest.raises(yatta.PayloadError):
            await runtime.run(jobs.make_lock)


async def test_a_running_runtime_goes_inline_and_back(start, tmp_path, monkeypatch):
    monkeypatch.setenv("JOURNAL", str(tmp_path / "journal"))
    runtime = await start(hooked())
    worker = await runtime.execute("model", "pid")
    with yatta.testing.inline(runtime):
        assert await runtime.execute("model", "pid") == os.getpid()
    assert (tmp_path / "journal").read_text().split() == ["setup", "setup", "teardown"]
    assert await runtime.execute("model", "pid") == worker


async def test_it_can_be_entered_from_another_thread_and_shut_down_inside(start):
    runtime, loop = await start(), asyncio.get_running_loop()

    def test():
        with yatta.testing.inline(runtime):
            seen = asyncio.run_coroutine_threadsafe(runtime.run(jobs.pid), loop).result()
            asyncio.run_coroutine_threadsafe(runtime.shutdown(), loop).result()
        return seen

    assert await asyncio.to_thread(test) == os.getpid()
    assert not runtime.get_health().workers


def test_coverage_sees_real_workers_when_set_up_as_the_manual_says(tmp_path):
    write(tmp_path, "def handler():\n    return 1\n", "work.py")
    write(tmp_path, '[tool.coverage.run]\npatch = ["subprocess", "_exit"]\n', "pyproject.toml")
    source = """
        import asyncio, yatta

        async def main():
            work = yatta.define_subsystem("work", "work")
            async with yatta.create_runtime(subsystems=[work], cpu_workers=1) as runtime:
                await runtime.execute("work", "handler")

        asyncio.run(main())
    """
    write(tmp_path, source)
    for step in (["run", "program.py"], ["combine"], ["json", "--include=work.py"]):
        subprocess.run([sys.executable, "-m", "coverage", *step], cwd=tmp_path, check=True)
    report = json.loads((tmp_path / "coverage.json").read_text())
    assert report["files"]["work.py"]["executed_lines"] == [1, 2]
