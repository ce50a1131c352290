"""A plain value crosses as pickle would carry it, and no bytes can harm the decoder."""

import collections
import enum
import pickle
import sys

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from fuzz.oracles import check_plain_decoding, shape_of
from yatta._wire import values
from yatta._wire.plain import decode_plain, encode_plain, encode_plain_call, is_plain

LIMIT = 1 << 20
ATOMS = st.one_of(
    st.none(), st.booleans(), st.integers(-(2**63), 2**63 - 1), st.floats(), st.text(), st.binary()
)
TREES = st.recursive(
    ATOMS | st.text(min_size=250, max_size=260),
    lambda each: st.lists(each) | st.lists(each).map(tuple) | st.dictionaries(ATOMS, each),
    max_leaves=25,
)


@st.composite
def graphs(draw):
    """Containers that hold each other at random, so with shared references and cycles."""
    nodes = [[]]
    for kind, first, second in draw(st.lists(st.tuples(*[st.integers(0, 50)] * 3), max_size=14)):
        one, other = nodes[first % len(nodes)], nodes[second % len(nodes)]
        if kind % 2 and type(one) is list:
            one.append(other)
        elif kind % 2 and type(one) is dict:
            one[second] = other
        else:
            nodes.append([[one, other], (one, other), {"one": one}][kind % 3])
    return draw(st.sampled_from([nodes, nodes[-1]]))


class Number(enum.IntEnum):
    ONE = 1


class Text(str):
    pass


def by_pickle(value):
    return shape_of(pickle.loads(pickle.dumps(value)))


@given(TREES)
@example([-129, -128, 127, 128, -0.0, "x" * 254, "x" * 255, "\0é\U0001f600", [0] * 255])
def test_a_plain_value_arrives_as_by_pickle(value):
    assert shape_of(decode_plain(encode_plain(value, LIMIT))) == by_pickle(value)


@given(graphs())
def test_shared_references_and_cycles_arrive_as_by_pickle(value):
    assert shape_of(values.unpack(values.pack(value, LIMIT))) == by_pickle(value)


@given(graphs(), TREES)
def test_arguments_share_what_they_shared(graph, tree):
    call = (graph, tree, graph), {"again": graph}
    assert shape_of(values.unpack(values.pack_call(*call, LIMIT))) == by_pickle(call)


def test_a_cycle_is_plain_unless_it_leads_back_to_a_tuple():
    cycle = []
    cycle.append(pair := (cycle, cycle))
    assert is_plain(encode_plain(cycle, LIMIT))
    assert encode_plain(pair, LIMIT) is None


def deep(depth):
    return [deep(depth - 1)] if depth else []


@pytest.mark.parametrize(
    "make",
    [
        lambda: 2**63,
        lambda: -(2**63) - 1,
        lambda: "\ud800",
        lambda: Number.ONE,
        lambda: Text("a"),
        lambda: bytearray(1),
        lambda: collections.OrderedDict(a=1),
        lambda: {(1, 2): 3},
        lambda: {1},
        lambda: deep(60),
        lambda: bytes(200_000),
        lambda: [str(n) for n in range(10, 5000)] * 2,
    ],
)
def test_any_other_value_is_left_to_pickle(make):
    value = [1, make()]
    assert encode_plain(value, LIMIT) is None
    assert encode_plain_call((), {"value": value}, LIMIT) is None
    assert shape_of(values.unpack(values.pack(value, LIMIT))) == by_pickle(value)


@given(TREES, st.integers(1, 300))
def test_an_encoding_is_made_exactly_when_it_fits(value, limit):
    whole = encode_plain(value, LIMIT)
    assert encode_plain(value, limit) == (whole if len(whole) <= limit else None)


@pytest.mark.parametrize("last", [None, 1000, 1.5, "x" * 300, [[]]])
def test_values_around_the_largest_size_are_whole_or_refused(last):
    values = [[bytes(size), last, last] for size in range(2**17 - 330, 2**17)]
    encoded = [encode_plain(value, sys.maxsize) for value in values]
    assert encoded[0] is not None
    assert encoded[-1] is None
    for value, data in zip(values, encoded, strict=True):
        assert data is None or decode_plain(data) == value


@given(TREES | graphs(), st.integers(0, 60), st.integers(0, 4), st.binary(max_size=6))
def test_a_garbled_encoding_is_refused_or_gives_a_plain_value(value, at, lost, noise):
    data = encode_plain(value, LIMIT) or b""
    check_plain_decoding(data[:at] + noise + data[at + lost :])


@given(TREES, st.data())
def test_half_an_encoding_is_refused(value, data):
    whole = encode_plain(value, LIMIT)
    with pytest.raises(ValueError, match="malformed"):
        decode_plain(whole[: data.draw(st.integers(0, len(whole) - 1))])
