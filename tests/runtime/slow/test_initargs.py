"""What an executor's workers inherit: `multiprocessing`'s objects, and large values."""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures.process import BrokenProcessPool
from types import SimpleNamespace

import numpy as np
import pytest

import yatta
from support import inherited
from support.scripts import run_script
from yatta._platform import has_linux_extras

FORK = multiprocessing.get_context("fork")
MB = 2**20
HAS_GIL = getattr(sys, "_is_gil_enabled", lambda: True)()

needs_linux = pytest.mark.skipif(not has_linux_extras(), reason="it needs Linux")
needs_gil = pytest.mark.skipif(not HAS_GIL, reason="it needs the GIL")


# These are programs of their own, because `multiprocessing` keeps descriptors and a process.
@pytest.mark.parametrize("method", [pytest.param("fork", marks=[needs_linux, needs_gil]), "spawn"])
def test_shared_objects_outlive_crashes_and_retirements(tmp_path, method):
    source = """
        import gc, multiprocessing, os, sys, yatta
        from support import inherited

        context = multiprocessing.get_context(sys.argv[1])
        queue, value, array = context.Queue(), context.Value("i"), context.Array("d", 4)
        event, condition, (ours, theirs) = context.Event(), context.Condition(), context.Pipe()
        shared = context.Lock(), queue, value, array, event, condition, theirs
        pool = yatta.Executor(1, None, inherited.keep, shared, max_tasks_per_child=2)
        theirs.close()
        del shared
        gc.collect()
        with pool:
            for number in range(4):
                with condition:
                    call = pool.submit(inherited.use_everything, number)
                    condition.wait()
                assert (call.result(), queue.get(), ours.recv()) == (None, number, number)
                if number == 2:
                    assert pool.submit(os._exit, 1).exception()
        print(value.value, array[:], event.is_set())
        try:
            ours.recv()
        except EOFError:
            print("closed")
    """
    result = run_script(tmp_path, source, method)
    assert (result.stdout, result.stderr) == ("4 [1.0, 2.0, 3.0, 4.0] True\nclosed\n", "")


@needs_linux
@needs_gil
def test_a_lock_keeps_its_state_its_sleepers_and_stays_held_if_its_holder_dies():
    held, semaphore = FORK.Lock(), FORK.Semaphore(0)
    held.acquire()
    sleeper = threading.Thread(target=semaphore.acquire, daemon=True)
    sleeper.start()
    with yatta.Executor(1, None, inherited.keep, (held, semaphore)) as pool:
        pool.submit(inherited.call, 1, "release").result()
        sleeper.join()
        assert not pool.submit(inherited.call, 0, "acquire", False).result()
        held.release()
        with yatta.Executor(1, None, inherited.keep, [held]) as other:
            assert other.submit(inherited.call, 0, "acquire", False).result()
            assert isinstance(other.submit(os._exit, 1).exception(), BrokenProcessPool)
        assert not held.acquire(block=False)
        held.release()
        assert pool.submit(inherited.call, 0, "acquire", False).result()


@needs_linux
@needs_gil
def test_a_lock_excludes_the_host_the_workers_and_later_forks(tmp_path):
    source = """
        import ctypes, multiprocessing, yatta
        from support import inherited

        context = multiprocessing.get_context("fork")
        shared = context.Lock(), context.RawValue("i")
        inherited.keep(*shared)
        with yatta.Executor(2, None, inherited.keep, shared) as pool:
            child = context.Process(target=inherited.count, args=[5000])
            child.start()
            calls = pool.map(inherited.count, [5000] * 2)
            inherited.count(5000), list(calls), child.join()
        print(shared[1].value)
        with yatta.Executor(1, None, inherited.keep, [ctypes.c_int(3)]) as pool:
            print(pool.submit(inherited.get).result())
    """
    result = run_script(tmp_path, source)
    assert (result.stdout, result.stderr) == ("20000\nc_int(3)\n", "")


@needs_linux
@needs_gil
def test_a_lock_that_a_fork_shares_already_is_refused_and_unharmed(tmp_path):
    source = """
        import multiprocessing, yatta

        context = multiprocessing.get_context("fork")
        event = context.Event()
        child = context.Process(target=event.wait)
        child.start()
        try:
            yatta.Executor(1, None, print, [event])
        except yatta.PayloadError as error:
            print(f"process {child.pid}" in str(error), '"spawn"' in str(error))
        event.set(), child.join()
    """
    assert run_script(tmp_path, source).stdout == "True True\n"


def test_off_linux_a_lock_of_the_fork_context_is_refused(monkeypatch):
    monkeypatch.setenv("_YATTA_PORTABLE", "1")
    with pytest.raises(yatta.PayloadError, match="spawn"):
        yatta.Executor(1, None, print, [FORK.Lock()])


@needs_linux
def test_without_the_gil_a_lock_of_the_fork_context_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "_is_gil_enabled", lambda: False, raising=False)
    with pytest.raises(yatta.PayloadError, match=r"free-threaded.*spawn"):
        yatta.Executor(1, None, print, [FORK.Lock()])


def test_a_runtimes_workers_share_the_hosts_tracker_and_do_not_hold_up_its_exit(tmp_path):
    source = """
        import asyncio, atexit, os, threading

        # This hook runs last. Python waits for the tracker at exit only if it has its pid.
        atexit.register(lambda: print(resource_tracker._resource_tracker._pid))

        import yatta
        from multiprocessing import resource_tracker

        def tracker():
            return os.fstat(resource_tracker.getfd()).st_ino

        async def main():
            ours = tracker()
            await runtime.start()  # and it is never shut down
            return await runtime.run(tracker) == ours

        if __name__ == "__main__":
            runtime = yatta.create_runtime(cpu_workers=1, io_workers=0)
            loop = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, daemon=True).start()
            print(asyncio.run_coroutine_threadsafe(main(), loop).result())
    """
    assert run_script(tmp_path, source).stdout == "True\nNone\n"


def test_shared_memory_outlives_the_workers_that_opened_it(tmp_path):
    source = """
        import os, yatta
        from multiprocessing import resource_tracker
        from multiprocessing.shared_memory import SharedMemory

        def increment(memory):
            memory.buf[0] += 1
            return os.fstat(resource_tracker.getfd()).st_ino

        if __name__ == "__main__":
            with yatta.Executor(1, max_tasks_per_child=1) as pool:
                memory = SharedMemory(create=True, size=1)
                trackers = {increment(memory), *pool.map(increment, [memory] * 2)}
            print(memory.buf[0], len(trackers))
            memory.unlink()
    """
    result = run_script(tmp_path, source)
    assert (result.stdout, result.stderr) == ("3 1\n", "")


@needs_linux
def test_tqdm_shares_its_lock_as_its_manual_says(tmp_path):
    pytest.importorskip("tqdm")
    source = """
        import yatta
        from tqdm import tqdm

        def is_free():
            return tqdm.get_lock().locks[0].acquire(False)

        if __name__ == "__main__":
            with yatta.Executor(1, None, tqdm.set_lock, [tqdm.get_lock()]) as pool:
                with tqdm.get_lock():
                    print(pool.submit(is_free).result())
                print(pool.submit(is_free).result())
    """
    result = run_script(tmp_path, source)
    assert (result.stdout, result.stderr) == ("False\nTrue\n", "")


@needs_linux
def test_large_values_are_held_once_and_are_copied_on_write():
    array, blob = np.ones(8 * MB), bytes(64 * MB)
    model = inherited.Model(SimpleNamespace(weights=bytes(64 * MB), size=ctypes.c_int()))
    given = array, blob, {"model": model}
    with yatta.Executor(1, None, inherited.keep, given, max_tasks_per_child=1) as pool:
        array[0] = 3  # they were copied as the executor was made
        for _ in range(2):
            first, own_bytes = pool.submit(inherited.read_all_and_write_one).result()
            assert first == 1
            assert own_bytes < 48 * MB


@needs_linux
def test_large_values_are_freed_by_the_time_that_shutdown_returns(tmp_path):
    source = """
        import os, yatta
        from yatta._wire import spare_files

        # On one core, a thread that is woken tends to run before the one that woke it.
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        counts = set()
        for size in [1, *[2**20] * 5]:
            with yatta.Executor(1, None, len, [bytes(size)]) as pool:
                pool.submit(int).result()
            spare_files.close_all()
            counts.add(len(os.listdir("/dev/fd")))
        print(len(counts))
    """
    result = run_script(tmp_path, source)
    assert (result.stdout, result.stderr) == ("1\n", "")


def test_the_finalizer_of_an_initarg_may_shut_the_executor_down(tmp_path):
    source = """
        import multiprocessing, weakref, yatta

        lock = multiprocessing.get_context("spawn").Lock()
        pool = yatta.Executor(1, None, id, [lock])
        finalizer = weakref.finalize(lock, pool.shutdown)
        del lock
        pool.submit(int).result()
        pool.shutdown()
        print(finalizer.alive)
    """
    assert run_script(tmp_path, source).stdout == "False\n"


@needs_linux
@needs_gil
def test_a_new_fork_server_has_the_same_locks_and_large_values():
    lock = FORK.Lock()
    with yatta.Executor(1, None, inherited.keep, (lock, bytes(MB))) as pool:
        os.kill(pool.submit(os.getppid).result(), signal.SIGKILL)
        assert isinstance(pool.submit(os._exit, 1).exception(), BrokenProcessPool)
        assert pool.submit(inherited.get, 1).result() == bytes(MB)
        with lock:
            assert not pool.submit(inherited.call, 0, "acquire", False).result()


@pytest.mark.parametrize("size", [2000, MB])
def test_arguments_that_share_a_part_still_do(size):
    inner = [bytes(size)]
    given = [inner], SimpleNamespace(inner=inner), np.zeros(size, "u1")
    with yatta.Executor(1, None, inherited.keep, given) as pool:
        assert pool.submit(inherited.are_the_same).result()
        assert pool.submit(inherited.call, 2, "fill", 1).result() is None
