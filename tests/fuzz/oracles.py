"""What must hold for any input. Each is checked against a slow and obvious way to get it."""

import re
import sqlite3
import struct
from itertools import pairwise

from wire.forger import HEADER
from yatta._wire import frames
from yatta._wire.framing import Decoder, encode
from yatta._wire.plain import decode_plain, encode_plain
from yatta.db._scripts import split

_BLANK = re.compile(r"(?:\s|\ufeff|--[^\n]*|/\*.*?\*/)*+", re.DOTALL)


def decode(stream, cuts, limit):
    """The frames, and the error if there was one."""
    decoder = Decoder(limit)
    edges = [0, *sorted(cuts), len(stream)]
    found = [frame for start, end in pairwise(edges) for frame in decoder.feed(stream[start:end])]
    return [(f.kind, f.task_id, f.at, f.seconds, f.body) for f in found], decoder.error


def check_decoding(stream, cuts, limit):
    found, error = decode(stream, [], limit)
    assert decode(stream, cuts, limit) == (found, error)
    again = b"".join(encode(kind, body, *fields) for kind, *fields, body in found)
    assert stream.startswith(again)
    assert all(len(frame[-1]) <= limit for frame in found)
    rest = stream[len(again) :]
    if len(rest) < HEADER.size:
        assert error is None
    elif error is None:  # it may wait only for a body that it would accept
        length = HEADER.unpack_from(rest)[2]
        assert len(rest) - len(encode(frames.PING)) < length <= limit


def shape_of(value, seen=None):
    """Equal only for values with the same types, contents, order and shared containers."""
    seen, kind = {} if seen is None else seen, type(value)
    if kind is float:
        return struct.pack("d", value)
    if kind not in (list, tuple, dict) or (kind is tuple and not value):
        return kind, value
    if id(value) in seen:
        return seen[id(value)]
    seen[id(value)] = len(seen)
    parts = [part for pair in value.items() for part in pair] if kind is dict else value
    return kind, [shape_of(part, seen) for part in parts]


def check_plain_decoding(data):
    """Any bytes are refused, or give a value that crosses again unchanged."""
    try:
        value = decode_plain(data)
    except ValueError:
        return
    if (again := encode_plain(value, 1 << 20)) is not None:
        assert shape_of(decode_plain(again)) == shape_of(value)


def check_splitting(script):
    assert list(split(script)) == list(_split_slowly(script))


def _split_slowly(script):
    start = 0
    for end in range(1, len(script) + 1):
        if end == len(script) or _ends_a_statement(script[start:end]):
            first = _BLANK.match(script, start, end).end()
            if first < end:
                yield script.count("\n", 0, first) + 1, script[first:end]
            start = end


def _ends_a_statement(text):
    """Asked of the text that would be run, which is without the blanks before it."""
    return text.endswith(";") and sqlite3.complete_statement(text[_BLANK.match(text).end() :])
