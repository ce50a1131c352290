"""Functions and classes that no worker can import cross by value."""

import dataclasses
import enum
import functools
import gc
import math
import threading
import traceback
import weakref

import pytest

import yatta
from support import jobs

counter = 0


async def test_lambdas_and_closures_work_in_every_kind_of_call(start):
    runtime, factor = await start(io_workers=1), 3

    def multiples(count):
        yield from (factor * n for n in range(count))

    async def role():
        return yatta.current_task().graph_id

    @functools.cache
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    assert await runtime.run(lambda x: math.floor(x) * factor, 2.5) == 6
    assert await runtime.run(sorted, [1, 2], key=lambda x: -x) == [2, 1]
    assert await runtime.run(role) == "io-pool"
    assert await runtime.run(fibonacci, 50) == 12_586_269_025
    assert await runtime.broadcast(lambda: factor) == [3]
    assert (await runtime.run(lambda x: lambda y: x + y, 1))(2) == 3
    async with runtime.stream(multiples, 3) as items:
        assert [each async for each in items] == [0, 3, 6]
    for chunksize in (1, 2):
        thunks = [lambda n=n: n for n in range(5)]
        async with runtime.map(lambda f: f() * factor, thunks, chunksize=chunksize) as results:
            assert [each async for each in results] == [0, 3, 6, 9, 12]


async def test_each_call_takes_a_new_copy_of_the_globals(start, monkeypatch):
    runtime = await start()

    def bump():
        global counter
        counter += 1
        return counter

    assert [await runtime.run(bump), await runtime.run(bump), counter] == [1, 1, 0]
    monkeypatch.setitem(globals(), "counter", 10)
    assert await runtime.run(bump) == 11


async def test_instances_and_exceptions_come_back_as_the_callers_own(start):
    runtime, seen = await start(), []

    class Colour(enum.Enum):
        RED = 1

    @dataclasses.dataclass(frozen=True)
    class Point:
        x: int
        colour: Colour = Colour.RED

        def note(self):
            seen.append(self.x)

    class Refused(LookupError):
        def __init__(self, *, point):
            super().__init__("refused")
            self.point = point

    class Slotted:
        __slots__ = ("size",)

        def __init__(self):
            self.size = 5

    def refuse(x):
        raise Refused(point=Point(x))

    method = Point.note
    point = await runtime.run(lambda p: dataclasses.replace(p, x=2), Point(1))
    assert (point, await runtime.run(Point, 3)) == (Point(2), Point(3))
    assert (await runtime.run(Slotted)).size == 5
    point.note()
    assert (Point.note, seen) == (method, [2])  # the worker's copy has not replaced it
    with pytest.raises(Refused) as caught:
        await runtime.run(refuse, 4)
    assert (type(caught.value), caught.value.point) == (Refused, Point(4))
    assert traceback.extract_tb(caught.tb)[-1].line == "raise Refused(point=Point(x))"
    async with runtime.map(refuse, range(2), chunksize=2, return_exceptions=True) as results:
        assert [type(each) async for each in results] == [Refused] * 2


async def test_a_call_keeps_its_class_alive_and_then_lets_go(start, door):
    runtime = await start()
    blocker, visitor = runtime.submit(jobs.hold, door.path), await door.arrival()
    call = runtime.submit(jobs.echo, type("Fresh", (), {"size": 7})())
    gc.collect()
    visitor.release()
    await blocker
    assert (await call).size == 7
    alive = weakref.ref(type(call.result()))
    del call
    await runtime.run(jobs.pid)
    gc.collect()
    assert alive() is None


async def test_a_variable_that_cannot_cross_is_named(start):
    runtime, lock = await start(), threading.Lock()
    with pytest.raises(yatta.PayloadError, match=r"variable 'lock' \(lock\) of .*<lambda>"):
        runtime.submit(lambda: math.pi and lock.locked())
    with open(__file__) as file, pytest.raises(yatta.PayloadError, match="variable 'file'"):
        runtime.submit(lambda: file.read(1))
