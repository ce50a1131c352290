"""Values with no importable name, and `Shared`: the cases that take long."""

import asyncio
import gc
import sys

import numpy
import pytest

import yatta
from support import jobs, scripts, seccomp, sharing
from support.door import until


async def test_fresh_functions_and_classes_fill_no_table(start):
    runtime = await start()

    def fresh(number):
        kind = type(f"Kind{number}", (), {})

        def function():
            return kind()

        function.__qualname__ = f"function_{number}"
        return function

    async def objects_after(numbers):
        for call in [runtime.submit(fresh(number)) for number in numbers]:
            await call
        return count_objects(), await runtime.run(count_objects)

    def count_objects():
        gc.collect()
        gc.collect()  # the first one runs the callbacks of weak references
        return len(gc.get_objects())

    before = await objects_after(range(1100))
    after = await objects_after(range(1100, 1600))
    assert max(now - earlier for earlier, now in zip(before, after, strict=True)) < 250


@pytest.mark.skipif(sys.platform != "linux" or not seccomp.NUMBERS, reason="it needs seccomp")
@pytest.mark.parametrize("forbidden", [[], ["memfd_create"]])
def test_share_uses_a_memfd_unless_a_filter_would_kill_the_host(tmp_path, forbidden):
    source = f"""
        import numpy, yatta
        from support import seccomp, sharing
        from yatta._platform import has_linux_extras

        seccomp.forbid(seccomp.KILL, *{forbidden})
        with yatta.share(numpy.ones(10**5)) as table, yatta.Executor(1) as pool:
            assert pool.submit(sharing.total, table).result() == 10**5
            mappings = int(has_linux_extras() and not {forbidden})
            assert pool.submit(sharing.holdings).result() == (1, mappings)
    """
    result = scripts.run_script(tmp_path, source)
    assert (result.returncode, result.stderr) == (0, "")


def test_in_a_script_only_what_a_worker_cannot_import_is_copied(tmp_path):
    source = """
        import yatta

        calls = 0

        def count():
            global calls
            calls += 1
            return calls

        if __name__ == "__main__":
            class Pair(tuple):
                pass

            def count_twice():
                return Pair([count(), count()])

            with yatta.Executor(1) as pool:
                assert pool.submit(count).result() == 1
                pair = pool.submit(count_twice).result()
                assert (type(pair), pair) == (Pair, (2, 3))
    """
    result = scripts.run_script(tmp_path, source)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("size", [10, 10**5])
async def test_a_shared_in_initargs_lasts_as_long_as_the_executor(size):
    with yatta.share([yatta.share(numpy.ones(size))]) as outer:
        keep_inner = lambda shared: sharing.keep(shared.value[0])  # noqa: E731
        pool = yatta.Executor(1, initializer=keep_inner, initargs=[outer])
    with pool:
        assert pool.submit(sharing.total_of_kept).result() == size
        assert isinstance(pool.submit(jobs.leave, 1).exception(), yatta.WorkerCrashError)
        assert pool.submit(sharing.total_of_kept).result() == size
    await until(lambda: sharing.holdings() == (0, 0))  # the executor's thread lets go last


def test_what_a_guard_redefines_or_makes_crosses_by_value(tmp_path):
    source = """
        import collections, typing, yatta

        def which():
            return "outer"

        if __name__ == "__main__":
            def which():
                return "guarded"

            class Point(typing.NamedTuple):
                x: int

            Pair = collections.namedtuple("Pair", "a b")
            with yatta.create_runtime(cpu_workers=1, io_workers=0).blocking as calls:
                print(calls.run(which), calls.run(list, [Pair(1, 2), Point(3)]))
    """
    assert scripts.run_script(tmp_path, source).stdout == "guarded [Pair(a=1, b=2), Point(x=3)]\n"


async def test_a_shared_instance_does_not_roll_its_class_back(start):
    class Model:
        rate = 1

    runtime = await start()
    with yatta.share(Model()) as shared:
        Model.rate = 2
        assert await runtime.run(lambda old, new: old.value and new.rate, shared, Model()) == 2


async def test_a_closed_shared_serves_only_the_calls_that_were_made_before(start, door):
    runtime, shared = await start(), yatta.share(b"x" * 100_000)
    with yatta.Executor(1) as pool:
        pool.submit(jobs.hold, door.path)
        visitor = await door.arrival()
        earlier = pool.submit(lambda it: len(it.value), shared)
        shared.close()
        with pytest.raises(yatta.PayloadError, match="closed"):
            await runtime.run(id, shared)
        visitor.release()
        assert await asyncio.wrap_future(earlier) == 100_000
