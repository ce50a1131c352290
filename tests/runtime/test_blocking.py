"""`runtime.blocking`: the runtime, for threads that have no event loop."""

import asyncio
import concurrent.futures as futures
import contextvars
import itertools
import os
import threading
import time
from functools import partial

import pytest

import yatta
from support import everyday, jobs
from support.door import is_running, ready_pids, until
from support.scripts import run_script


@pytest.fixture
def make():
    runtimes = []

    def make(*subsystems, **options):
        options = {"cpu_workers": 1, "io_workers": 0} | options
        runtimes.append(yatta.create_runtime(subsystems=subsystems, **options))
        return runtimes[-1]

    yield make
    for runtime in runtimes:
        runtime.blocking.shutdown()


def test_every_way_to_call(make):
    blocking = make(yatta.define_subsystem("jobs", "support.jobs"), cpu_workers=2).blocking
    assert blocking.run(pow, 2, exp=3) == 8
    assert blocking.execute("jobs", "echo", [1]) == [1]
    calls = [blocking.submit(partial(pow, 2), n) for n in range(500)]
    assert {each.result() for each in futures.as_completed(calls)} == {2**n for n in range(500)}
    assert len(set(blocking.broadcast(os.getpid))) == 2
    with blocking.stream(everyday.numbers, 2000) as items:
        assert list(items) == list(range(2000))
    with futures.ThreadPoolExecutor(8) as threads:
        assert list(threads.map(partial(blocking.run, abs), range(400))) == list(range(400))
    assert (blocking.drain(), blocking.get_active_task_count()) == (True, 0)
    assert blocking.get_health().ready
    assert [each.name for each in blocking.get_topology().subsystems] == ["jobs"]


def test_it_has_every_method_of_the_runtime(make):
    runtime = make()
    public = {name for name in dir(runtime) if name[0] != "_"} - {"blocking"}
    assert public == {name for name in dir(runtime.blocking) if name[0] != "_"}


def test_errors_are_those_of_the_async_api(make):
    blocking = make().blocking
    with pytest.raises(yatta.TaskTimeoutError):
        blocking.options(timeout_ms=50).run(time.sleep, 60)
    with pytest.raises(yatta.WorkerCrashError):
        blocking.run(jobs.segfault)
    with pytest.raises(yatta.HandlerNotFoundError):
        blocking.submit(yatta.ref("no", "such"))
    for _ in range(2):  # before its route is known, and after
        with pytest.raises(yatta.PayloadError, match="Argument 1"):
            blocking.submit(jobs.echo, threading.Lock())
    blocking.pause_work()
    with pytest.raises(yatta.WorkPausedError):
        blocking.submit(jobs.echo, 1)


@pytest.mark.parametrize("chunksize", [1, 7, "auto"])
def test_a_map_reads_its_items_lazily_on_the_callers_thread(make, chunksize):
    blocking, threads, reused = make(max_queue=2).blocking, set(), [0]

    def items():
        for reused[0] in itertools.count():
            threads.add(threading.get_ident())
            yield reused

    with blocking.map(sum, items(), chunksize=chunksize) as results:
        assert list(itertools.islice(results, 300)) == list(range(300))
    assert threads == {threading.get_ident()}
    mixed = [1, 0, threading.Lock(), 2]
    with blocking.map(
        everyday.invert, mixed, chunksize=chunksize, return_exceptions=True
    ) as results:
        assert list(map(type, results)) == [float, ZeroDivisionError, yatta.PayloadError, float]
    failing = (1 // n for n in (1, 1, 0))
    with blocking.map(abs, failing, chunksize=chunksize, ordered=False) as results:
        assert [next(results), next(results)] == [1, 1]
        with pytest.raises(ZeroDivisionError):
            next(results)


def test_leaving_a_stream_closes_its_generator(make, tmp_path):
    with make().blocking.stream(everyday.endless, tmp_path / "journal") as items:
        assert next(items) == 0
    assert (tmp_path / "journal.closed").exists()


async def test_cancel_stops_running_work_and_a_full_queue_refuses_at_once(make, door):
    blocking = make(max_queue=1).blocking
    call, visitor = blocking.submit(jobs.hold, door.path), await door.arrival()
    queued = blocking.submit(os.getpid)
    with pytest.raises(yatta.QueueFullError):
        blocking.submit(os.getpid)
    waiting = asyncio.create_task(asyncio.to_thread(futures.wait, [call]))
    assert (call.running(), call.cancel(), call.cancel()) == (False, True, True)
    assert (await waiting).done == {call}
    await visitor.leaves()
    assert (queued.result(), queued.cancel()) == (visitor.pid, False)


def test_callbacks_may_block_and_run_in_the_callers_context(make):
    blocking, seen = make(context=[everyday.request_id]).blocking, []

    def on_progress(done, _):
        seen.append((done, everyday.request_id.get(), blocking.run(abs, -done)))

    def main():
        everyday.request_id.set("r-1")
        assert blocking.run(everyday.whose_request) == "r-1"
        assert blocking.options(on_progress=on_progress).run(everyday.count_to, 3) == 3

    contextvars.copy_context().run(main)
    assert seen == [(n, "r-1", n) for n in (1, 2, 3)]
    chained = futures.Future()
    call = blocking.submit(time.sleep, 0.01)
    call.add_done_callback(lambda _: chained.set_result(blocking.run(abs, -1)))
    assert chained.result() == 1


async def test_calls_go_to_the_loop_that_started_it(start):
    runtime = await start()
    assert await asyncio.to_thread(runtime.blocking.run, os.getpid) == await runtime.run(os.getpid)
    with pytest.raises(RuntimeError, match="await"):
        runtime.blocking.run(os.getpid)

    def use_block():
        with runtime.blocking:
            pass

    await asyncio.to_thread(use_block)
    assert runtime.get_health().ready
    await asyncio.to_thread(runtime.blocking.shutdown)
    with pytest.raises(yatta.RuntimeClosedError):
        runtime.blocking.run(os.getpid)


async def test_an_awaited_start_drains_its_thread_and_loses_no_call(make, door):
    runtime, done = make(), threading.Event()
    call, visitor = runtime.blocking.submit(jobs.hold, door.path), await door.arrival()

    def keep_calling():
        while not done.is_set():
            runtime.blocking.run(os.getpid)

    callers = asyncio.gather(*(asyncio.to_thread(keep_calling) for _ in range(3)))
    starting = asyncio.create_task(runtime.start())
    await asyncio.sleep(0)
    visitor.release()
    await starting
    assert call.result(0) == visitor.pid != await runtime.run(os.getpid)
    done.set()
    await callers
    await runtime.shutdown()


def test_a_failed_start_is_tried_again_by_the_next_call(make, tmp_path):
    file = tmp_path / "late.py"
    blocking = make(yatta.define_subsystem("late", file)).blocking
    with pytest.raises(yatta.MountError):
        blocking.execute("late", "one")
    file.write_text("import time; time.sleep(0.6)\ndef one(): return 1")
    assert blocking.options(timeout_ms=500).execute("late", "one") == 1


async def test_a_block_drains_unless_an_exception_breaks_it(make, door):
    blocking = make().blocking
    with blocking, blocking:
        calls = [blocking.submit(time.sleep, 0.01) for _ in range(3)]
    assert [each.result(0) for each in calls] == [None] * 3
    with pytest.raises(KeyboardInterrupt), blocking:  # noqa: PT012
        call, visitor = blocking.submit(jobs.hold, door.path), await door.arrival()
        raise KeyboardInterrupt
    assert isinstance(call.exception(0), yatta.RuntimeClosedError)
    assert not is_running(visitor.pid)


async def test_unregistering_waits_for_blocking_calls(make, door):
    runtime = make()
    runtime.blocking.register_subsystem(yatta.define_subsystem("jobs", "support.jobs"))
    call, visitor = runtime.blocking.submit(jobs.hold, door.path), await door.arrival()
    leaving = asyncio.create_task(asyncio.to_thread(runtime.blocking.unregister_subsystem, "jobs"))
    await until(lambda: not runtime.blocking.get_topology().subsystems)
    visitor.release()
    await leaving
    assert {call.result(0)} == ready_pids(runtime.blocking)


def test_it_runs_inline_and_then_for_real(make):
    runtime = make()
    for _ in range(2):
        with yatta.testing.inline(runtime):
            assert runtime.blocking.run(jobs.pid) == os.getpid()
        assert runtime.blocking.run(jobs.pid) != os.getpid()


PROGRAM = """
    import asyncio, atexit, os, signal, sys, threading, time, warnings, yatta

    runtime = yatta.create_runtime(cpu_workers=1, io_workers=0, drain_timeout_ms=1500)
    blocking = runtime.blocking

    def say(text, seconds=0):
        time.sleep(seconds)
        print(text, flush=True)

    def interrupt_host(pid):
        try:
            os.kill(pid, signal.SIGINT)
            time.sleep(60)
        finally:
            say("stopped")

    def exits():
        blocking.submit(say, "drained", 0.1)
        blocking.submit(say, "too slow", 60)
        atexit.register(say, "hook")

    def ctrl_c():
        try:
            blocking.run(interrupt_host, os.getpid())
        except KeyboardInterrupt:
            blocking.run(say, "next")

    def forks():
        warnings.filterwarnings("ignore", ".* is multi-threaded, use of fork", DeprecationWarning)
        worker = blocking.run(os.getpid)
        stay, leave = os.pipe()
        if not (child := os.fork()):
            os.read(stay, 1)
            say(blocking.run(os.getpid) != worker)
            sys.exit()
        say(blocking.run(os.getpid) == worker)
        blocking.shutdown()
        os.write(leave, b"x")
        os.waitpid(child, 0)

    def loses_its_loop():
        async def main():
            await runtime.start()
            return await asyncio.to_thread(blocking.submit, time.sleep, 60)

        say(type(asyncio.run(main()).exception()).__name__)

    if __name__ == "__main__":
        globals()[sys.argv[1]]()
"""


@pytest.mark.parametrize(
    ("scenario", "output"),
    [
        ("exits", "drained hook"),
        ("ctrl_c", "stopped next"),
        ("forks", "True True"),
        ("loses_its_loop", "RuntimeClosedError"),
    ],
)
def test_in_a_program_that(tmp_path, scenario, output):
    result = run_script(tmp_path, PROGRAM, scenario)
    assert (result.stdout.split(), result.stderr) == (output.split(), "")
