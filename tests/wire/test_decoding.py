"""However the byte stream is split, it decodes alike."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fuzz.oracles import check_decoding, decode
from wire.forger import HEADER
from yatta._wire import frames
from yatta._wire.framing import encode

LIMIT = 64
FRAMES = st.tuples(
    st.sampled_from(sorted(frames.KINDS)),
    st.integers(0, 2**64 - 1),
    st.floats(-1e10, 1e10),
    st.floats(0, 1e8),
    st.binary(max_size=LIMIT),
)
CUTS = st.lists(st.integers(0, 500))


def encoded(sent):
    return b"".join(encode(kind, body, *fields) for kind, *fields, body in sent)


@given(st.lists(FRAMES, max_size=6), CUTS)
def test_frames_arrive_as_they_were_sent(sent, cuts):
    stream = encoded(sent)
    assert decode(stream, cuts, LIMIT) == (sent, None)
    assert decode(stream, range(len(stream)), LIMIT) == (sent, None)


@given(st.lists(FRAMES, max_size=3), FRAMES, CUTS, st.data())
def test_half_a_frame_is_never_delivered(sent, last, cuts, data):
    half = encoded([last])[: -data.draw(st.integers(1, len(encoded([last]))))]
    assert decode(encoded(sent) + half, cuts, LIMIT) == (sent, None)


@given(st.lists(FRAMES, max_size=4), st.integers(0, 300), st.integers(0, 9), st.binary(), CUTS)
def test_a_garbled_stream_fails_at_the_same_place_in_any_split(sent, at, lost, noise, cuts):
    stream = encoded(sent)
    check_decoding(stream[:at] + noise + stream[at + lost :], cuts, LIMIT)


@pytest.mark.parametrize("kept", range(0, 20, 3))
def test_a_short_body_is_not_made_up_from_the_next_frame(kept):
    short = encode(frames.RESULT, bytes(20), 1)[: HEADER.size + kept]
    found, error = decode(short + encode(frames.RESULT, b"x" * 60, 2), [], LIMIT)
    assert (found, bool(error)) == ([], True)


@given(st.lists(FRAMES, max_size=3), st.integers(LIMIT + 1, 2**64 - 1), CUTS)
def test_an_oversized_frame_is_refused_at_its_header(sent, length, cuts):
    stream = encoded(sent) + HEADER.pack(frames.RESULT, 1, length, 0, 0)
    found, error = decode(stream, cuts, LIMIT)
    assert found == sent
    assert f"{length} bytes" in error
