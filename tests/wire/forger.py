"""Handlers that damage their own worker's channel, as a stray write or a full memory might."""

import ctypes
import os
import pickle
import random
import struct
from pathlib import Path

from support import jobs
from yatta._task_context import find_context
from yatta._wire import frames, ring
from yatta._wire.framing import Decoder, encode
from yatta._wire.specs import RequestView

HEADER = struct.Struct("=BQQdd")
NOISE = b"\x80\x05 not a pickle"


def _channel():
    return find_context().send.__self__


def _write(data):
    _channel()._replies.write(data)


def _fail_once(attribute, base, method, *arguments):
    """Put an object in the channel whose method raises, and puts the real one back."""
    channel = _channel()
    real = getattr(channel, attribute)

    def fail(*_):
        setattr(channel, attribute, real)
        raise MemoryError

    setattr(channel, attribute, type("Failing", (base,), {method: fail})(*arguments))


def _task_id():
    request = find_context().request
    return RequestView(*request).task_id if request else 0


def echo(value):
    return value


def pid():
    return os.getpid()


def lose_the_next_request():
    _fail_once("_decoder", Decoder, "feed", 0)
    return os.getpid()


def lose_the_reply():
    with ring.create_file() as file:
        _fail_once("_replies", ring.RingWriter, "write", file.fileno(), ring.REPLIES, -1)


def lose_credit():
    lose_the_next_request()
    while True:
        yield bytes(100_000)


async def lose_credit_async():
    for item in lose_credit():
        yield item


def oversize(kind):
    _write(HEADER.pack(kind, _task_id(), 2**40, 0, 0))


def garble_header(kind):
    _write(encode(kind, b"", _task_id(), seconds=float("nan")))


def garble_body(kind, body=NOISE):
    _write(encode(kind, body, _task_id()))
    return "its own result"


def garble_and_answer(kind):
    """One write, so that the host reads the answer together with the frame before it."""
    answer = encode(frames.RESULT, pickle.dumps("forged"), _task_id())
    _write(encode(kind, NOISE, _task_id()) + answer)


def cut_header(kind):
    _write(encode(kind, NOISE, _task_id())[:12])
    return bytes(100)


def cut_body(kind):
    _write(encode(kind, pickle.dumps(bytes(50)), _task_id())[: HEADER.size + 30])
    return bytes(100)


def cut_and_die(kind):
    _write(encode(kind, NOISE, _task_id())[:-1])
    os._exit(1)


def cut_and_swallow(kind, door):
    """Writes only a header, so the host takes all later replies for this frame's body."""
    _write(HEADER.pack(kind, _task_id(), 1 << 19, 0, 0))
    jobs.hold(door)


def maybe_answer_for_the_next(forges):
    if forges:
        _write(encode(frames.RESULT, pickle.dumps("forged"), _task_id() + 1))
    return forges


def setup():
    garble_body(int(os.environ["KIND"]))


def overwrite_rings(seed, start, end):
    """Fill this part of the worker's shared memory with zeros, or with noise from a seed."""
    with open("/proc/self/maps") as maps:
        area = next(line for line in maps if "yatta-rings" in line)
    data = random.Random(seed).randbytes(end - start) if seed else bytes(end - start)
    ctypes.memmove(int(area.partition("-")[0], 16) + start, data, len(data))
    return os.getpid()


def truncate_rings():
    (link,) = [
        each
        for each in Path("/proc/self/map_files").iterdir()
        if "yatta-rings" in os.readlink(each)
    ][:1]
    os.truncate(link, 0)
