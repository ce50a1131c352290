"""Values with no importable name, and `Shared`, outside the async API. See also tests/behaviour."""

import asyncio
import os
import subprocess
import sys
import textwrap

import numpy
import pytest

import yatta
from support import jobs, sharing
from yatta._platform import has_linux_extras
from yatta._wire import segments

NOTEBOOK = """
    import dataclasses, functools, sys, typing, yatta

    UserId = typing.NewType("UserId", int)
    RATE = 2

    @dataclasses.dataclass
    class Order:
        user: UserId

        @functools.cached_property
        def price(self):
            return self.user * RATE

    class Refused(Exception):
        pass

    def place(user):
        if user < 0:
            raise Refused(Order(user))
        return Order(Order(user).price)

    runtime = yatta.create_runtime(cpu_workers=1, io_workers=0)
    assert runtime.blocking.run(abs, -1) == 1 and "cloudpickle" not in sys.modules
    assert runtime.blocking.run(place, 2) == Order(4)
    RATE = 3
    assert (Order(1).price, runtime.blocking.run(place, 2)) == (3, Order(6))
    error = runtime.blocking.submit(place, -1).exception()
    assert (type(error), error.args) == (Refused, (Order(-1),))
    with yatta.share(Order(5)) as shared:
        assert runtime.blocking.run(lambda: shared.value) == Order(5)
    with yatta.Executor(1, initializer=place, initargs=[1]) as pool:
        assert list(pool.map(place, [1, 2], chunksize=2)) == [Order(3), Order(6)]
    with yatta.testing.inline(runtime):
        assert runtime.blocking.run(place, 1) == Order(3)
        assert type(runtime.blocking.submit(place, -1).exception()) is Refused
"""


def test_a_program_on_standard_input():
    source = textwrap.dedent(NOTEBOOK)
    result = subprocess.run(
        [sys.executable], input=source, capture_output=True, text=True, check=False
    )
    assert (result.returncode, result.stderr) == (0, "")


async def test_an_executors_queued_calls_keep_a_shared_that_is_closed(door):
    with yatta.Executor(1) as pool:
        pool.submit(jobs.hold, door.path)
        visitor = await door.arrival()
        with yatta.share(numpy.ones(10**5)) as table:
            futures = [pool.submit(sharing.total, table), pool.submit(lambda: sharing.total(table))]
        visitor.release()
        assert await asyncio.gather(*map(asyncio.wrap_future, futures)) == [10**5] * 2
        assert "has been closed" in str(pool.submit(sharing.total, table).exception())
        assert pool.submit(sharing.holdings).result() == (0, 0)


async def test_inline_workers_do_not_keep_a_shared_alive(start):
    runtime = await start()
    with yatta.testing.inline(runtime):
        with yatta.share(numpy.ones(10**5)) as table:
            assert await runtime.run(sharing.total, table) == 10**5
        assert await runtime.run(sharing.holdings) == (0, 0)


@pytest.mark.skipif(not has_linux_extras(), reason="only Linux has seals")
def test_the_memory_is_sealed():
    with yatta.share(bytes(10**5)) as shared:
        descriptor = segments.segment_of(shared).file.descriptor
        with pytest.raises(PermissionError):
            os.pwrite(descriptor, b"x", 0)
