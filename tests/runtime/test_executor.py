"""The standard library's `Executor`, as it documents it."""

import asyncio
import concurrent.futures as futures
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures.process import BrokenProcessPool

import pytest

import yatta
from support import batching, everyday, inherited, jobs
from support.scripts import run_script


@pytest.fixture
def pool():
    with yatta.Executor(2) as pool:
        yield pool


def test_submit_map_wait_and_as_completed(pool):
    calls = [pool.submit(pow, 2, exp=n) for n in range(500)]
    assert isinstance(pool, futures.Executor)
    assert {each.result() for each in futures.as_completed(calls)} == {2**n for n in range(500)}
    assert not futures.wait(calls).not_done
    for chunksize in (1, 7):
        assert list(pool.map(pow, range(50), [2] * 40, chunksize=chunksize)) == [
            n * n for n in range(40)
        ]
    with pytest.raises(ZeroDivisionError):
        list(pool.map(everyday.invert, [1, 0]))


def test_any_thread_may_submit(pool):
    with futures.ThreadPoolExecutor(8) as threads:
        results = threads.map(lambda n: pool.submit(jobs.echo, n).result(), range(400))
        assert list(results) == list(range(400))


@pytest.mark.parametrize("size", [1, 2**20])
def test_calls_of_a_batched_function_fill_their_batches(size):
    with yatta.Executor(1) as pool:
        calls = [pool.submit(batching.lingering, bytes(size)) for _ in range(9)]
        late = futures.wait(calls, timeout=30).not_done  # one that is not full lingers for ever
        pool.kill_workers()
    assert not late


def test_shutdown_waits_for_a_call_that_is_admitted_as_the_pool_falls_idle(tmp_path):
    source = """
        import time, yatta

        def cancel_second():
            second.cancel()

        class Cancelling:
            def __reduce__(self):
                return cancel_second, ()

        def slow(make):
            time.sleep(0.1)  # so that no call is prefetched behind it
            return make()

        if __name__ == "__main__":
            with yatta.Executor(1) as pool:
                _, second, third = [pool.submit(slow, make) for make in (Cancelling, int, int)]
            print(third.result())
    """
    assert run_script(tmp_path, source).stdout == "0\n"


def test_a_crash_fails_only_the_task_that_was_running():
    with yatta.Executor(1) as pool:
        calls = [pool.submit(jobs.leave if n == 100 else jobs.echo, n) for n in range(200)]
    with pytest.raises(BrokenProcessPool) as caught:
        calls.pop(100).result()
    assert isinstance(caught.value, yatta.WorkerCrashError)
    assert caught.value.exit_code == 100
    assert [each.result() for each in calls] == [n for n in range(200) if n != 100]


def test_it_takes_the_standard_constructor_arguments():
    context = multiprocessing.get_context("spawn")
    with yatta.Executor(1, context, jobs.remember, ("a", 1), max_tasks_per_child=1) as pool:
        assert list(pool.map(jobs.look_up, "aa")) == [1, 1]
        assert pool.submit(os.getpid).result() != pool.submit(os.getpid).result()
    for count in (0, -1):
        with pytest.raises(ValueError, match="max_workers must be greater than 0"):
            yatta.Executor(count)


def test_a_failing_initializer_breaks_it_and_says_why():
    with yatta.Executor(1, initializer=everyday.invert, initargs=[0]) as pool:
        for _ in range(2):
            with pytest.raises(BrokenProcessPool, match="ZeroDivisionError"):
                pool.submit(os.getpid).result()


def test_there_is_a_deadline_only_if_asked(pool):
    assert pool.submit(everyday.introspect).result()[-1] is None
    with yatta.Executor(1, task_timeout_ms=50) as strict, pytest.raises(yatta.TaskTimeoutError):
        strict.submit(time.sleep, 60).result()


async def test_pending_futures_can_be_cancelled_and_running_ones_cannot(door):
    pool = yatta.Executor(1, max_queue=2)
    running, visitor = pool.submit(jobs.hold, door.path), await door.arrival()
    one, other = pool.submit(os.getpid), pool.submit(os.getpid)
    with pytest.raises(yatta.QueueFullError):
        pool.submit(os.getpid)
    assert (running.running(), running.cancel(), one.cancel()) == (True, False, True)
    pool.shutdown(wait=False, cancel_futures=True)
    assert other.cancelled()
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(os.getpid)
    visitor.release()
    await asyncio.to_thread(pool.shutdown)
    assert running.result(0) == visitor.pid
    assert not futures.wait([one, other], timeout=0).not_done


async def test_run_in_executor(pool):
    assert await asyncio.get_running_loop().run_in_executor(pool, jobs.echo, 1) == 1


def test_one_that_is_dropped_finishes_its_work_and_ends():
    call = yatta.Executor(1).submit(jobs.echo, 1)
    assert call.result() == 1
    for thread in threading.enumerate():
        if thread.name == "yatta-executor":
            thread.join()


def test_a_program_that_forgets_shutdown_finishes_its_work_and_exits(tmp_path):
    source = """
        import yatta

        pool = yatta.Executor(1)

        def greet(name):
            print("hello", name)

        if __name__ == "__main__":
            pool.submit(greet, "a"), pool.submit(greet, "b")
    """
    result = run_script(tmp_path, source)
    assert (result.returncode, result.stdout, result.stderr) == (0, "hello a\nhello b\n", "")


def test_it_works_with_managers_and_nests_with_other_pools(tmp_path):
    source = """
        import multiprocessing, yatta
        from concurrent.futures import ProcessPoolExecutor

        SPAWN = multiprocessing.get_context("spawn")

        def double(number):
            return 2 * number

        def nest(kind):
            with kind(1, SPAWN) as pool:
                return pool.submit(double, 2).result()

        def forget(queue):
            yatta.Executor(1).submit(queue.put, "put")

        if __name__ == "__main__":
            with yatta.Executor(1) as pool, SPAWN.Manager() as manager:
                print(*pool.map(nest, [yatta.Executor, ProcessPoolExecutor]))
                child = SPAWN.Process(target=forget, args=[queue := manager.Queue()])
                child.start(), child.join()
                print(queue.get_nowait())
    """
    result = run_script(tmp_path, source)
    assert (result.stdout, result.stderr) == ("4 4\nput\n", "")


async def test_its_futures_wait_and_time_out_as_the_standard_ones_do(pool, door):
    call, visitor = pool.submit(jobs.hold, door.path), await door.arrival()
    assert all(hasattr(call, name) for name in vars(futures.Future()))
    for timeout in (-1, 0, 0.01):
        with pytest.raises(TimeoutError):
            call.result(timeout)
    waiters = asyncio.gather(*(asyncio.to_thread(call.result) for _ in range(3)))
    visitor.release()
    assert await waiters == [visitor.pid] * 3


class Reducing:
    """Runs an action on the executor's own thread, as it is pickled."""

    def __init__(self, action):
        self.action = action

    def __reduce__(self):
        self.action()
        return int, ()


def test_pickling_neither_uses_the_deadline_nor_ends_the_executor():
    with yatta.Executor(1, task_timeout_ms=1000) as pool:
        assert pool.submit(abs, Reducing(lambda: time.sleep(1.1))).result() == 0
        assert isinstance(pool.submit(abs, Reducing(sys.exit)).exception(), yatta.PayloadError)
        inner = []
        pool.submit(abs, Reducing(lambda: inner.append(pool.submit(abs, -1)))).result()
        assert inner[0].result() == 1


async def test_a_callback_may_block_or_shut_it_down_and_delays_no_deadline(door):
    pool, stopped, called = yatta.Executor(1, task_timeout_ms=1000), threading.Event(), []
    first, visitor = pool.submit(jobs.hold, door.path), await door.arrival()
    first.add_done_callback(lambda _: stopped.wait() and pool.shutdown())
    overdue = pool.submit(jobs.hold, door.path)
    visitor.release()
    await (await door.arrival()).leaves()
    overdue.add_done_callback(called.append)
    stopped.set()
    pool.shutdown()
    assert (type(overdue.exception()), called) == (yatta.TaskTimeoutError, [overdue])


def test_each_worker_has_a_name_of_its_own_and_the_host_for_a_parent():
    with yatta.Executor(1, max_tasks_per_child=1) as pool:
        names, parents = zip(*(pool.submit(inherited.lineage).result() for _ in "ab"), strict=True)
    assert len({*names, "MainProcess"}) == 3
    assert set(parents) == {(os.getpid(), multiprocessing.current_process().name, True)}


def test_it_preloads_and_runs_async_functions():
    options = {"initializer": inherited.keep_async, "initargs": [7], "preload": ["colorsys"]}
    with yatta.Executor(1, **options) as pool:
        assert pool.submit(inherited.is_loaded, "colorsys").result()
        assert pool.submit(asyncio.sleep, 0, "woke").result() == "woke"
        assert pool.submit(inherited.get).result() == 7
    with pytest.raises(ValueError, match="preload"):
        yatta.Executor(preload=["not a name"])


@pytest.mark.parametrize(
    ("method", "initializer", "ending"),
    [
        ("terminate_workers", None, signal.SIGTERM),
        ("kill_workers", None, signal.SIGKILL),
        ("terminate_workers", inherited.ignore_sigterm, signal.SIGKILL),
    ],
)
async def test_ending_the_workers_ends_every_future(door, method, initializer, ending):
    with yatta.Executor(1, initializer=initializer) as pool:
        running, waiting = pool.submit(jobs.hold, door.path), pool.submit(os.getpid)
        await door.arrival()
        getattr(pool, method)()
        assert waiting.cancelled()
        with pytest.raises(BrokenProcessPool, match=method) as caught:
            running.result()
        assert caught.value.signal == ending
        with pytest.raises(RuntimeError, match="after shutdown"):
            pool.submit(os.getpid)
    getattr(pool, method)()


async def test_terminating_runs_the_workers_own_handler_even_after_shutdown(door, tmp_path):
    with yatta.Executor(1, None, inherited.note_sigterm, [tmp_path / "note"]) as pool:
        running, _ = pool.submit(jobs.hold, door.path), await door.arrival()
        pool.shutdown(wait=False)
        pool.terminate_workers()
    assert (running.exception().exit_code, (tmp_path / "note").read_text()) == (7, "noted")


@pytest.mark.parametrize("has_begun", [False, True])
async def test_killing_does_not_wait_for_an_initializer(door, has_begun):
    with yatta.Executor(1, None, jobs.hold, [door.path]) as pool:
        waiting = pool.submit(os.getpid)
        if has_begun:
            await door.arrival()
        pool.kill_workers()
    assert waiting.cancelled()
    assert futures.wait([waiting], timeout=0).done


def test_it_goes_inline_and_has_its_own_workers_back_afterwards():
    with yatta.Executor(2, None, inherited.keep, [[7]], task_timeout_ms=60_000) as pool:
        for _ in range(2):
            with yatta.testing.inline(pool) as same:
                assert same.submit(os.getpid).result() == os.getpid()
                assert pool.submit(everyday.introspect).result()[-1] is None
                assert inherited.given == [[7]]
                unawaited = pool.submit(abs, -1)
            assert unawaited.result(0) == 1
            assert pool.submit(os.getpid).result() != os.getpid()
    with pytest.raises(TypeError, match="inline"), yatta.testing.inline(object()):
        pass
