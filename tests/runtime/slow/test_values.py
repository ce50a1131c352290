"""Values with no importable name, and `Shared`: the cases that take long."""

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
