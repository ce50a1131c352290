"""Hosts with system-call filters, a hidden /proc, odd descriptors, or no Python of their own."""

import multiprocessing.spawn
import os
import resource
import subprocess
import sys
import textwrap

import pytest

import yatta
from support import seccomp
from support.scripts import environment, run_script, write

linux_only = pytest.mark.skipif(
    sys.platform != "linux" or "_YATTA_PORTABLE" in os.environ, reason="it tests Linux's features"
)
needs_seccomp = pytest.mark.skipif(seccomp.NUMBERS is None, reason="unknown system call numbers")

PROGRAM = """
import asyncio, os, resource, sys, yatta
from support import seccomp

async def use(runtime):
    assert sum(await asyncio.gather(*(runtime.submit(abs, -1) for _ in range(500)))) == 500
    assert await runtime.run(bytes, b"x" * 2**20) == b"x" * 2**20
    assert not runtime.get_metrics().incidents

async def main(**options):
    async with yatta.create_runtime(**dict(cpu_workers=1, io_workers=1) | options) as runtime:
        await use(runtime)
"""


def run(folder, source):
    result = run_script(folder, PROGRAM + textwrap.dedent(source))
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@linux_only
@needs_seccomp
@pytest.mark.parametrize("action", ["KILL", "REFUSE"])
def test_optional_system_calls_may_be_forbidden(tmp_path, action):
    run(tmp_path, f"seccomp.forbid(seccomp.{action}, *seccomp.NUMBERS); asyncio.run(main())")


@linux_only
def test_a_stopped_task_loses_only_its_own_processes_with_most_of_proc_hidden(tmp_path):
    hide = ["unshare", "-rmpf", "sh", "-c", 'mount -t proc -o subset=pid proc /proc && "$@"', "-"]
    if subprocess.run([*hide, "true"], capture_output=True, check=False).returncode:
        pytest.skip("this machine does not allow /proc to be mounted")
    source = """
        import asyncio, os, subprocess, time, yatta

        def start_one():
            return subprocess.Popen(["sleep", "60"]).pid

        def start_one_and_wait():
            yield start_one()
            time.sleep(60)

        async def main():
            options = dict(cpu_workers=1, io_workers=0, max_worker_memory_mb=500)
            async with yatta.create_runtime(**options) as runtime:
                older = await runtime.run(start_one)
                async with runtime.stream(start_one_and_wait) as items:
                    newer = await anext(items)
                await runtime.run(abs, 0)
                print(*(os.path.exists(f"/proc/{name}") for name in ("loadavg", older, newer)))

        if __name__ == "__main__":
            asyncio.run(main())
    """
    command = [*hide, sys.executable, write(tmp_path, source)]
    assert subprocess.check_output(command, env=environment(), text=True) == "False True False\n"


@pytest.mark.parametrize("closed", [(1,), (0, 1, 2)])
def test_standard_streams_may_be_closed(tmp_path, closed):
    source = f"""
        async def main():
            async with yatta.create_runtime(cpu_workers=1, io_workers=1) as runtime:
                await runtime.run(os.write, 1, b"noise")
                await runtime.run(os.write, 2, b"")
                await use(runtime)

        for number in {closed}:
            os.close(number)
        asyncio.run(main())
    """
    run(tmp_path, source)


@pytest.mark.skipif(resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 2048, reason="a low hard limit")
def test_descriptors_may_be_past_1023(tmp_path):
    source = """
        async def substitute():
            async with yatta.create_runtime(cpu_workers=1, io_workers=0) as runtime:
                await use(runtime)
                with yatta.testing.inline(runtime):
                    await use(runtime)

        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
        while os.open(os.devnull, os.O_RDONLY) < 1024:
            pass
        asyncio.run(substitute())
    """
    run(tmp_path, source)


@pytest.mark.parametrize("limit", [8, 28])
def test_a_low_descriptor_limit_is_named_and_left_alone(tmp_path, limit):
    source = f"""
        limits = {limit}, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        try:
            asyncio.run(main(cpu_workers=4))
        except yatta.YattaError as error:
            print(error)
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == limits
    """
    assert f"(RLIMIT_NOFILE) is {limit}," in run(tmp_path, source)


@pytest.fixture
def set_executable(monkeypatch):
    monkeypatch.setattr(multiprocessing.spawn, "_python_exe", None)
    return multiprocessing.set_executable


async def test_a_frozen_program_needs_set_executable(start, monkeypatch, set_executable):
    python = sys.executable
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    monkeypatch.setattr(sys, "executable", "/opt/shop/shop")
    with pytest.raises(yatta.YattaError, match=r"frozen program itself.*set_executable"):
        await start()
    set_executable("/no/such/python")
    with pytest.raises(yatta.YattaError, match="'/no/such/python' is not a program"):
        await start()
    set_executable(python)
    assert await (await start()).run(abs, -1) == 1


async def test_an_embedded_python_uses_its_environment(start, monkeypatch, set_executable):
    monkeypatch.setattr(sys, "orig_argv", [])
    monkeypatch.setattr(sys, "executable", "/usr/bin/webserver")
    assert await (await start()).run(eval, "__import__('sys').prefix") == sys.prefix


def test_a_program_that_is_mistaken_for_python_does_not_multiply(tmp_path):
    # The depth is counted, so that this stays bounded if the guard is ever broken.
    script = f'[ "$DEPTH" = x ] && exit 1\nDEPTH=x exec {sys.executable} program.py\n'
    write(tmp_path, f'#!/bin/sh\necho "$DEPTH." >> starts\n{script}', "app").chmod(0o755)
    source = "sys.executable = os.path.abspath('app'); asyncio.run(main(io_workers=0))"
    result = run_script(tmp_path, PROGRAM + source)
    assert "started this program as if it were a Python" in result.stderr
    assert set((tmp_path / "starts").read_text().split()) == {"."}


def test_a_limit_on_the_size_of_files_costs_only_speed(tmp_path):
    run(
        tmp_path, "resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)); asyncio.run(main())"
    )
