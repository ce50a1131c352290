"""Handlers that write in the ledger. Each takes its call's number, and answers with it."""

import asyncio
import ctypes
import os
import resource
import signal
import time
from contextlib import contextmanager

from chaos import ledger
from yatta import TaskInterrupted

ITEMS = 5
MEMORY_MB = 120
_hoard = []


def setup():
    global _begun, _finished, _interrupted
    _begun, _finished, _interrupted = ledger.open_for_writing()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


@contextmanager
def _recorded(number):
    _begun[number] += 1
    try:
        yield
    except (TaskInterrupted, asyncio.CancelledError):
        _interrupted[number] += 1
        raise
    _finished[number] += 1


def stamped(number):
    """Large enough to be sent in a shared buffer."""
    return number.to_bytes(8) * 40_000


def echo(number):
    with _recorded(number):
        return number


async def echo_async(number):
    with _recorded(number):
        await asyncio.sleep(0)
        return number


def throw(number):
    with _recorded(number):
        raise LookupError(number)


def large(number, value):
    with _recorded(number):
        return value


def items(number):
    with _recorded(number):
        for index in range(ITEMS):
            yield number, index, stamped(number) if index % 2 else b""


def segfault(number):
    with _recorded(number):
        ctypes.string_at(0)


def freeze(number):
    with _recorded(number):
        while True:
            os.kill(os.getpid(), signal.SIGSTOP)


def spin(number):
    with _recorded(number):
        while True:
            time.monotonic()


def spin_in_c(number):
    with _recorded(number):
        sum(range(10**15))


def hoard(number):
    with _recorded(number):
        _hoard.append(b"x" * (MEMORY_MB << 20))
        return number


def starve(number):
    """Leaves the worker at its limit, for Yatta's own code and later tasks to run into."""
    with _recorded(number):
        with open("/proc/self/statm") as statm:
            limit = int(statm.read().split()[0]) * resource.getpagesize() + number % 4 * 300_000
        resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
        return bytearray(1 << 30)


def finish_at(number, moment):
    with _recorded(number):
        while time.monotonic() < moment:
            time.sleep(0)
        return number


async def finish_at_async(number, moment):
    with _recorded(number):
        while time.monotonic() < moment:
            await asyncio.sleep(0)
        return number


def linger(number, seconds):
    return finish_at(number, time.monotonic() + seconds)


async def linger_async(number, seconds):
    return await finish_at_async(number, time.monotonic() + seconds)
