"""Values arrive as the type that they left as."""

import json
import re
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Literal
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import yatta
from jobs import handlers, typed
from jobs.tools import ECHO, errors, sql
from jobs.typed import Customer, Guest, Line, Order, Plan, Visit
from yatta._wire.annotations import rebuild_arguments
from yatta._wire.json_values import arguments_from_json, arguments_to_json, fingerprint
from yatta.jobs import JobFailedError

PARIS = ZoneInfo("Europe/Paris")
ADA = {"fullName": "Ada", "site": "https://ada.example/", "since": datetime(2030, 1, 2, tzinfo=UTC)}
zones = st.sampled_from([None, UTC, PARIS, timezone(timedelta(hours=-3.5))])
scalars = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False, allow_infinity=False),
    st.text(max_size=5), st.binary(max_size=5), st.uuids(), st.dates(), st.timedeltas(),
    st.datetimes(timezones=zones), st.times(timezones=zones), st.decimals(allow_nan=False),
)  # fmt: skip
values = st.recursive(
    scalars | st.sets(scalars, max_size=3) | st.frozensets(scalars, max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.text(max_size=2), inner, max_size=3)
        | st.dictionaries(st.integers(), inner, max_size=3)
    ),
)


def described(value):
    """Tells apart what `==` does not, such as 1 and 1.0, or two zones."""
    if isinstance(value, dict):
        return [(key, described(item)) for key, item in value.items()]
    if isinstance(value, list | set | frozenset):
        items = list(map(described, value))
        return type(value), items if isinstance(value, list) else sorted(items, key=str)
    if isinstance(value, datetime | time):
        return type(value), value.isoformat(), value.tzinfo
    return repr(value)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(values)
def test_a_stored_value_comes_back_the_same(value):
    [back], kwargs = arguments_from_json(arguments_to_json([value], {"k": value}))
    assert described(back) == described(kwargs["k"]) == described(value)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers() | st.text() | st.booleans(), max_size=3))
def test_a_fingerprint_is_the_sorted_json(args):
    assert fingerprint(args, {}) == json.dumps([args, {}], separators=(",", ":"))
    assert fingerprint([{"b", "a"}], {"y": args, "x": 1}) == fingerprint(
        [{"a", "b"}], {"x": 1, "y": args}
    )


async def test_arguments_and_results_keep_their_types(host, client):
    await host()
    value = {
        "id": uuid4(),
        "twice": datetime(2030, 10, 27, 2, 30, tzinfo=PARIS, fold=1),
        "rest": [date(2030, 1, 2), time(9), timedelta(-1), Decimal("1.50"), b"\0\xff", {1: {2, 3}}],
    }
    job = await client.enqueue(yatta.ref("work", "same"), value)
    assert described(await client.wait(job.id)) == described(value)
    done = await client.get(job.id)
    assert described(done.result) == described(done.args[0]) == described(value)


async def test_a_dict_that_looks_like_a_tag_stays_a_dict(host, client, database):
    await host()
    tags = [
        {"0": "UUID"},
        {"$type": "datetime", "value": "x"},
        ["set", None],
        [[], {}, {"0": "set"}],
    ]
    for value in tags, [tags, UUID(int=1)]:
        job = await client.enqueue(yatta.ref("work", "same"), value)
        assert await client.wait(job.id) == value
    [(stored,)] = sql(database, f"SELECT result FROM yatta_jobs WHERE id = {job.id}")
    assert json.loads(stored) == [tags, str(UUID(int=1))]


@pytest.mark.parametrize(
    "types", ['{"0":{"0":"os.system"}}', '{"0":{"9":"UUID"}}', '"set"', "[1]", '{"0":{"0":"date"}}']
)
def test_corrupt_types_make_the_arguments_corrupt(types):
    assert arguments_from_json(f'[["x"],{{}},{types}]') is None


def test_subclasses_of_containers_are_stored_as_those():
    point = namedtuple("Point", "x y")(1, 2)
    assert arguments_to_json([OrderedDict(a=point)], {}) == '[[{"a":[1,2]}],{}]'


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        ({"a": [1, object()]}, "args[0]['a'][1] is of type object"),
        (Order(uuid4(), [Line(float("inf"))]), "args[0].lines[0].price is inf"),
        ({uuid4(): 1}, "args[0] is a dict with keys of type UUID"),
        ([{(1, 2)}], "args[0][0] is a set of tuples"),
        (Customer(**ADA, token="hunter2"), "args[0]['token'] is a secret"),
        (Order, "args[0] is of type type"),
    ],
)
async def test_what_is_refused_is_named_with_its_place(value, problem):
    with pytest.raises(yatta.PayloadError, match=re.escape(problem)):
        await yatta.jobs.JobQueue("never-opened.db").enqueue(ECHO, value)


@pytest.mark.parametrize("workload", ["cpu", "io"])
async def test_classes_are_rebuilt_from_annotations(host, start, workload):
    subsystem = yatta.define_subsystem("typed", typed, workload=workload)
    jobs = await host(await start(subsystem, io_workers=1))
    order, line = Order(uuid4(), [Line(Decimal("2.50"), Plan.PAID)]), Line(Decimal(1))
    for args, kwargs in [
        ((order, Plan.FREE, Plan.PAID), {"spare": {Plan.PAID: line}}),
        ((None,), {"visit": Visit(Customer(**ADA)), "count": "not checked", "other": {"a": 1}}),
        ((None,), {"visit": Visit(Guest(number=1))}),
    ]:
        job = await jobs.enqueue(typed.describe, *args, **kwargs)
        assert await jobs.wait(job.id) == typed.describe(*args, **kwargs)
    for customer in Customer(**ADA), ADA:  # a web tier that lacks the class sends its data
        job = await jobs.enqueue(typed.greet, customer)
        assert "full_name='Ada'" in await jobs.wait(job.id)
    made = await jobs.enqueue_many(typed.total, [line, {"price": []}, order.lines[0]])
    assert [await jobs.wait(made[n].id) for n in (0, 2)] == [Decimal(1), Decimal("2.50")]

    misfits = {
        made[1]: r"'lines'.*price",
        await jobs.enqueue(typed.describe, {"id": "seven"}): r"'order'.*\$\.id",
        await jobs.enqueue(typed.describe, None, "gold"): r"'plans'.*'gold'",
        await jobs.enqueue(typed.greet, ADA | {"since": "soon"}): r"'customer'[\s\S]*since",
    }
    for job, problem in misfits.items():
        with pytest.raises(JobFailedError, match=problem) as failed:
            await jobs.wait(job.id)
        assert errors(failed.value.job) == ["PayloadError"]


async def test_an_enum_with_no_annotation_arrives_as_its_value(host):
    jobs = await host()
    assert await jobs.wait((await jobs.enqueue(handlers.same, Plan.FREE)).id) == "free"


@dataclass
class Cat:
    name: str


@dataclass
class Dog:
    name: str
    plan: Literal[Plan.PAID]


@dataclass
class Home:
    pets: dict[str, tuple[Cat | Dog, ...]]


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (Plan | str, Plan.FREE),
        (Plan | str, "other"),
        (Cat | dict, {"a": 1}),
        (list[Cat | Dog | None], [Dog("Rex", Plan.PAID), None, Cat("Tom")]),
        (Home, Home({"in": (Cat("Tom"), Dog("Rex", Plan.PAID))})),
    ],
)
def test_unions_are_rebuilt(hint, value):
    def handler(given: hint): ...

    args, kwargs = arguments_from_json(arguments_to_json([value], {}))
    rebuild_arguments(handler, args, kwargs)
    assert repr(args) == repr([value])
    with pytest.raises(yatta.PayloadError, match="'given' does not fit"):
        rebuild_arguments(handler, [1.5], {})
