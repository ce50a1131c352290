"""`Executor` and `runtime.blocking`, in each kind of program, and at its exit."""

import signal
import subprocess
import sys
import time
import zipapp
from textwrap import dedent

import pytest

import yatta
from support.scripts import run_script, running_script, write

SCRIPT = """
    import dataclasses, yatta

    @dataclasses.dataclass
    class Square:
        area: int

    def set_up(value):
        global offset
        offset = value

    def main(number):
        return Square(number * number + globals().get("offset", 0))

    if __name__ == "__main__":
        with yatta.Executor(1, None, set_up, [100]) as pool:
            print(pool.submit(main, 2).result() == Square(104))
        print(yatta.create_runtime(cpu_workers=1, io_workers=0).blocking.run(main, 3) == Square(9))
"""
PATCH = "from gevent import monkey; monkey.patch_all()\n"
MAKERS = {
    "executor": "yatta.Executor(2)",
    "blocking": "yatta.create_runtime(cpu_workers=2, io_workers=0).blocking",
}
each_kind = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


def check(result, output):
    assert (result.stderr, result.stdout, result.returncode) == ("", output, 0)


@pytest.mark.parametrize(
    "arguments",
    [
        "-m cProfile -o out app/__main__.py",
        "-m cProfile -o out -m app",
        "-m profile -o out app/__main__.py",
        "app.pyz",
    ],
)
def test_under_a_profiler_and_in_a_zipapp(tmp_path, arguments):
    zipapp.create_archive(write(tmp_path, SCRIPT, "app/__main__.py").parent, tmp_path / "app.pyz")
    command = [sys.executable, *arguments.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    check(result, "True\nTrue\n")


@each_kind
@pytest.mark.parametrize("closed", [[1], [0, 1]])
def test_with_standard_streams_closed(tmp_path, make, closed):
    source = f"""
        import os, sys, yatta

        list(map(os.close, {closed}))
        with {make} as pool:
            print(pool.submit(os.write, 1, b"noise").result(), file=sys.stderr)
    """
    result = run_script(tmp_path, source)
    assert (result.stderr, result.returncode) == ("5\n", 0)


def test_a_task_that_was_prefetched_behind_slow_ones_does_not_time_out():
    with yatta.Executor(1, task_timeout_ms=1000) as pool:
        list(pool.map(time.sleep, [0] * 500))  # after quick tasks, a worker is sent many at a time
        assert list(pool.map(time.sleep, [0.3] * 5 + [0])) == [None] * 6


@each_kind
@pytest.mark.parametrize("head", [PATCH, "import yatta\n" + PATCH], ids=["first", "after-yatta"])
def test_a_greenlet_that_waits_lets_the_others_run(tmp_path, make, head):
    source = f"""
        import concurrent.futures as futures, gevent, gevent.event, os, time, yatta

        def await_file(name):
            while not os.path.exists(name):
                time.sleep(0.001)
            return name

        def stream_file(name):
            yield await_file(name)

        def called_back(future):
            result = gevent.event.AsyncResult()
            future.add_done_callback(lambda _: gevent.sleep(0) or result.set(future.result()))
            return result.get()

        def first(reading):
            with reading as items:
                return next(items)

        if __name__ == "__main__":
            pool = {make}
            submit = lambda name: pool.submit(await_file, name)
            ways = [
                lambda name: submit(name).result(),
                lambda name: futures.wait([submit(name)]).done.pop().result(),
                lambda name: next(futures.as_completed([submit(name)])).result(),
                lambda name: called_back(submit(name)),
            ]
            if isinstance(pool, yatta.Executor):
                ways.append(lambda name: next(pool.map(await_file, [name])))
            else:
                ways.append(lambda name: first(pool.map(await_file, [name])))
                ways.append(lambda name: first(pool.stream(stream_file, name)))
                ways.append(lambda name: pool.broadcast(await_file, name)[0])
                ways.append(lambda name: submit(name) and pool.drain() and name)
            with pool:
                pool.submit(abs, 0).result()
                for name, way in zip("abcdefgh", ways):
                    gevent.spawn(lambda: open(name, "w").close())  # it runs only if we yield
                    assert way(name) == name
                many = [gevent.spawn(lambda n=n: pool.submit(abs, -n).result()) for n in range(300)]
                assert [each.get() for each in many] == list(range(300))
                calls = [pool.submit(abs, -n) for n in range(300)]
                assert len(list(futures.as_completed(calls))) == 300
                assert pool.submit(os._exit, 1).exception().exit_code == 1
            print(gevent.wait() is not None)  # nothing of ours keeps the hub waiting
    """
    check(run_script(tmp_path, head + dedent(source)), "True\n")


def test_a_greenlet_that_never_yields_puts_off_no_deadline_limit_or_import(tmp_path):
    source = """
        import gevent, os, threading, time, yatta

        def spin_until(future):
            while not future.done():
                pass
            return future

        def hoard():
            kept = b"x" * 200_000_000
            time.sleep(60)

        def report():
            yatta.progress(1)

        if __name__ == "__main__":
            options = dict(cpu_workers=1, io_workers=0, hard_memory_limit_mb=100, kill_grace_ms=50)
            runtime = yatta.create_runtime(**options)
            with runtime.blocking as calls:
                for future in (
                    calls.options(timeout_ms=100).submit(time.sleep, 60),
                    calls.submit(hoard),
                ):
                    print(type(spin_until(future).exception()).__name__)
                half = calls.submit(eval, "__import__('fractions').Fraction(1, 2)")
                print(spin_until(half).result())
                hub = gevent.get_hub()
                calls.options(on_progress=lambda *_: print(gevent.get_hub() is hub)).run(report)
                with yatta.testing.inline(runtime):
                    print(calls.run(os.getpid) == os.getpid())
            with yatta.testing.inline(yatta.Executor()) as pool:
                print(pool.submit(os.getpid).result() == os.getpid())
    """
    result = run_script(tmp_path, PATCH + dedent(source))
    check(result, "TaskTimeoutError\nMemoryLimitError\n1/2\nTrue\nTrue\nTrue\n")


def test_a_preloaded_module_may_monkey_patch(tmp_path):
    write(tmp_path, PATCH, "patches.py")
    source = """
        import os, patches, yatta

        with yatta.Executor(1, preload=["patches"]) as pool:
            print(pool.submit(os._exit, 3).exception().exit_code, pool.submit(abs, -1).result())
    """
    check(run_script(tmp_path, source), "3 1\n")


@each_kind
@pytest.mark.parametrize("head", ["", PATCH], ids=["plain", "gevent"])
def test_work_is_done_before_exit_hooks_run(tmp_path, make, head):
    source = f"""
        import atexit, time, yatta

        def slowly():
            time.sleep(0.2)
            return __import__("fractions").Fraction(1, 2)  # the host has yet to import this

        if __name__ == "__main__":
            called = []
            hook = lambda: print(future.done(), *called, pool.submit(abs, -1).result())
            atexit.register(lambda: print(future.done()))
            pool = {make}
            future = pool.submit(slowly)
            future.add_done_callback(lambda _: called.append(future.result()))
            atexit.register(hook)
    """
    check(run_script(tmp_path, head + dedent(source)), "True 1/2 1\nTrue\n")


@pytest.mark.skipif(sys.version_info[:2] == (3, 12), reason="it may start no thread by then")
def test_so_is_that_of_a_thread_that_outlives_the_main_one(tmp_path):
    source = """
        import atexit, threading, time
        from yatta import Executor

        def late():
            global pool, future
            threading.main_thread().join()
            pool = Executor(1)
            future = pool.submit(time.sleep, 0.2)

        atexit.register(lambda: print(future.done()))
        threading.Thread(target=late).start()
    """
    check(run_script(tmp_path, source), "True\n")


def test_a_daemon_thread_that_keeps_an_executor_busy_does_not_hold_up_exit(tmp_path):
    source = """
        import contextlib, threading, time, yatta

        def feed():
            with contextlib.suppress(RuntimeError):
                ahead = pool.submit(time.sleep, 0.01)
                while True:
                    ahead, behind = pool.submit(time.sleep, 0.01), ahead
                    behind.result()
                    fed.set()

        pool, fed = yatta.Executor(1), threading.Event()
        threading.Thread(target=feed, daemon=True).start()
        fed.wait()
    """
    check(run_script(tmp_path, source), "")


async def test_ctrl_c_ends_the_wait_at_exit(tmp_path, door):
    source = """
        import contextlib, sys, threading, yatta
        from support import jobs

        def announce():
            with contextlib.suppress(RuntimeError):
                while not threading.Event().wait(0.01):
                    pool.submit(abs, 0)
            print("exiting", flush=True)

        pool = yatta.Executor(1)
        pool.submit(jobs.hold, sys.argv[1])
        threading.Thread(target=announce, daemon=True).start()
    """
    async with running_script(tmp_path, source, door.path) as host:
        visitor = await door.arrival()
        assert host.stdout.readline() == "exiting\n"
        host.send_signal(signal.SIGINT)
        await visitor.leaves()
        assert host.wait() == 0


@each_kind
def test_no_ctrl_c_leaves_the_pool_unusable(tmp_path, make):
    source = f"""
        import random, signal, yatta

        if __name__ == "__main__":
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            pool, delay = {make}, random.Random(0).uniform
            for _ in range(1500):
                assert pool.submit(abs, -1).result(60) == 1
                try:
                    signal.setitimer(signal.ITIMER_REAL, delay(0.0005, 0.002), 0.5)
                    while True:
                        pool.submit(abs, 1).result()
                except KeyboardInterrupt:
                    signal.setitimer(signal.ITIMER_REAL, 0)
    """
    assert run_script(tmp_path, source).returncode == 0


def test_ctrl_c_under_asyncio_run_may_land_on_any_line_that_ends_a_call(tmp_path):
    source = """
        import asyncio, itertools, signal, sys, yatta

        async def main(lines):
            def trace(frame, event, _):
                nonlocal lines
                code = frame.f_code  # compiled code takes a signal only as it calls Python's
                if "/yatta/" not in code.co_filename and "call_soon" not in code.co_name:
                    return None
                if (lines := lines - 1) == 0:
                    signal.raise_signal(signal.SIGINT)
                return trace

            asyncio.get_running_loop().set_exception_handler(print)
            async with yatta.create_runtime(cpu_workers=1, io_workers=0) as runtime:
                sys.settrace(trace)
                try:
                    for number in itertools.count():
                        call = runtime.submit(abs, 1)
                        await (asyncio.gather(call) if number % 2 else call)
                finally:
                    sys.settrace(None)

        if __name__ == "__main__":
            for lines in range(1, 50):
                try:
                    asyncio.run(main(lines))
                except KeyboardInterrupt:
                    pass
    """
    check(run_script(tmp_path, source), "")


def test_a_call_with_slow_progress_ends_and_calls_back_before_the_block_or_the_program(tmp_path):
    source = """
        import time, yatta

        def work():
            yatta.progress(1)
            return 42

        if __name__ == "__main__":
            slow = {"on_progress": lambda *_: time.sleep(0.3)}
            with yatta.create_runtime(cpu_workers=1, io_workers=0).blocking as calls:
                future = calls.options(**slow).submit(work)
            print(future.done())
            calls = yatta.create_runtime(cpu_workers=1, io_workers=0).blocking
            calls.options(**slow).submit(work).add_done_callback(lambda it: print(it.result()))
    """
    assert run_script(tmp_path, source).stdout.split() == ["True", "42"]


def test_a_send_that_is_interrupted_leaves_no_later_call_with_another_function(tmp_path):
    source = """
        import asyncio, contextlib, yatta
        from unittest import mock
        from yatta._wire.shared_buffers import SharedBuffer

        async def main():
            async with yatta.create_runtime(cpu_workers=1, io_workers=0) as runtime:
                await runtime.run(len, b"")
                await runtime.run(repr, b"")
                with mock.patch.object(SharedBuffer, "send", side_effect=KeyboardInterrupt):
                    with contextlib.suppress(KeyboardInterrupt):
                        await runtime.run(len, bytes(1 << 20))
                print(await runtime.run(len, b"abc"))

        if __name__ == "__main__":
            asyncio.run(main())
    """
    result = run_script(tmp_path, source)
    assert (result.returncode, result.stdout) == (0, "3\n")
    assert "a request to it was cut short" in result.stderr


def test_a_forked_child_cannot_cancel_its_parents_calls(tmp_path):
    source = """
        import asyncio, os, time, yatta

        def nap(value):
            time.sleep(0.3)
            return value

        async def main():
            async with yatta.create_runtime(cpu_workers=1, io_workers=1) as runtime:
                calls = runtime.submit(asyncio.sleep, 0.3, "io"), runtime.submit(nap, "cpu")
                await runtime.run(asyncio.sleep, 0.05)
                if not (pid := os.fork()):
                    for call in calls:
                        call.cancel()
                    os._exit(0)
                os.waitpid(pid, 0)
                print(*await asyncio.gather(*calls, runtime.run(asyncio.sleep, 0, "next")))

        if __name__ == "__main__":
            asyncio.run(main())
    """
    result = run_script(tmp_path, source)
    assert (result.returncode, result.stdout.split()) == (0, ["io", "cpu", "next"])


def test_a_child_forked_inside_a_block_has_blocks_of_its_own(tmp_path):
    source = """
        import os, time, yatta

        if __name__ == "__main__":
            runtime = yatta.create_runtime(cpu_workers=1, io_workers=0)
            with runtime.blocking:
                if not (pid := os.fork()):
                    with runtime.blocking as calls:
                        future = calls.submit(time.sleep, 0.1)
                    print(future.done(), calls.get_health().ready, flush=True)
                else:
                    os.waitpid(pid, 0)
    """
    result = run_script(tmp_path, source)
    assert (result.returncode, result.stdout.split()) == (0, ["True", "False"])
