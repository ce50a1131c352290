"""The files of large values are reused, but never while anything can still read them."""

import asyncio
import os
import resource
import signal
import time

import numpy
import psutil
import pytest

from support import jobs
from support.door import until
from yatta._platform import has_linux_extras
from yatta._wire import spare_files

pytestmark = pytest.mark.skipif(not has_linux_extras(), reason="files are reused only on Linux")
SIZE = 1 << 17


def spare_inodes(pid):
    found = set()
    for each in os.scandir(f"/proc/{pid}/fd"):
        try:
            if "yatta-shared_buffer" in os.readlink(each):
                found.add(os.stat(each).st_ino)
        except FileNotFoundError:
            continue
    return found


async def test_a_result_that_is_held_never_changes(start):
    runtime, held = await start(), {}
    for number in range(40):
        result = await runtime.run(jobs.echo, numpy.full(SIZE + number // 16, number))
        if number % 3 == 0:
            held[number] = result[5:]  # only a view of it
    assert all((array == number).all() for number, array in held.items())


async def test_an_argument_that_a_handler_keeps_never_changes(start):
    runtime = await start()
    for number in range(12):
        await runtime.run(jobs.remember, number % 8, numpy.full(SIZE, number % 8))
    for number in range(8):
        assert (await runtime.run(jobs.look_up, number) == number).all()


async def test_a_result_that_only_a_fork_of_the_host_holds_never_changes(start):
    runtime, (read, write) = await start(), os.pipe()
    result = await runtime.run(jobs.echo, numpy.full(SIZE, 7))
    if not (child := spare_files.libc.fork()):
        os.read(read, 1)
        os._exit(0 if (result == 7).all() else 1)
    try:
        del result
        for number in range(6):
            await runtime.run(jobs.echo, numpy.full(SIZE, number))
        os.write(write, b"!")
        assert os.waitpid(child, 0)[1] == 0
    except BaseException:
        os.kill(child, signal.SIGKILL)
        raise
    finally:
        os.close(read), os.close(write)


async def test_calls_from_many_threads_never_share_a_file(start):
    runtime = await start(cpu_workers=2)

    def call(number):
        array = numpy.full(SIZE, number)
        return all((runtime.blocking.run(jobs.echo, array) == number).all() for _ in range(25))

    assert all(await asyncio.gather(*(asyncio.to_thread(call, number) for number in range(6))))


async def test_files_are_reused_and_then_freed_with_their_thread(start):
    runtime, seen = await start(), set()
    worker = psutil.Process(await runtime.run(jobs.pid))
    threads = worker.num_threads()
    for _ in range(30):
        await runtime.run(jobs.make_bytes, 8 * SIZE)
        await runtime.run(len, bytes(8 * SIZE))
        seen |= spare_inodes(worker.pid) | spare_inodes(os.getpid())
    assert 2 <= len(seen) <= 2 * spare_files.MAX_FILES
    await until(lambda: not (spare_inodes(worker.pid) or spare_inodes(os.getpid())))
    await until(lambda: worker.num_threads() == threads)


async def test_files_are_freed_while_a_test_has_patched_sleep(start, monkeypatch):
    runtime = await start()
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("slept"))
    await runtime.run(len, bytes(8 * SIZE))
    await until(lambda: not spare_inodes(os.getpid()))


@pytest.mark.measures_memory
async def test_spare_files_take_none_of_a_limited_address_space(start):
    runtime = await start()
    await runtime.run(resource.setrlimit, resource.RLIMIT_AS, (1 << 40, 1 << 40))
    for _ in range(4):
        await runtime.run(jobs.make_bytes, 8 * SIZE)
    assert await runtime.run(spare_files.mapped_bytes) == 0
