"""Functions and classes that no worker can import cross by value."""

import dataclasses
import datetime
import enum
import functools
import gc
import math
import sys
import threading
import traceback
import typing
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


async def test_an_enums_members_keep_their_state_and_their_aliases(start):
    class Priced(enum.Enum):
        def __init__(self, months, rate):
            self.cents = months * rate

    class Plan(Priced):
        PAID = 12, 900
        YEARLY = 12, 900

    class Status(int, enum.Enum):
        def __new__(cls, code, word):
            member = int.__new__(cls, code)
            member._value_ = word
            cls._value2member_map_[code] = member
            return member

        GONE = 410, "gone"

    class Access(enum.IntFlag):
        NONE, READ, WRITE, BOTH = 0, 1, 2, 3

    class Day(datetime.date, enum.Enum):
        FIRST = 2030, 1, 2

    class Pair(tuple, enum.Enum):
        ORIGIN = 0, 1

    class Word(enum.StrEnum):
        YES = enum.auto()

    def look():
        plans = Plan.PAID.cents, Plan["YEARLY"], list(Plan)
        statuses = Status.GONE + 1, Status("gone"), Status(410)
        flags = Access["BOTH"], ~Access.READ, Access(0).name, list(Access)
        return plans, statuses, flags, Day.FIRST.day, Pair.ORIGIN[1], Word.YES.upper()

    runtime = await start()
    assert [await runtime.run(look) for _ in range(2)] == [look()] * 2


async def test_a_class_keeps_its_annotations(start):
    class Order:
        cents: int

    class Rush(Order):
        pass

    class Row(typing.NamedTuple):
        order: Order

    class Form(typing.TypedDict):
        name: str

    def look():
        return [typing.get_type_hints(each) for each in (Order, Rush, Row, Form)]

    assert await (await start()).run(look) == look()


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from 3.14")
async def test_an_annotation_may_name_what_only_a_type_checker_knows(start):
    @dataclasses.dataclass
    class Order:
        lines: list[Unknown]  # noqa: F821
        cents: int = 5

    def price(order: Unknown, *, times: int = 2) -> int:  # noqa: F821
        return order.cents * times, list(Order.__annotations__), price.__annotations__["times"]

    assert await (await start()).run(price, Order([])) == (10, ["lines", "cents"], int)
