"""Values with no importable name, and `Shared`: the cases that take long."""

import gc
import sys

import pytest

from support import scripts, seccomp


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
