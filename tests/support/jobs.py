"""Handlers for the tests. Those that take a `door` knock at it once they have begun."""

import asyncio
import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from os.path import basename  # noqa: F401  (imported, and so not a handler)

from yatta._wire import shared_buffers
from yatta._wire.frames import STREAM_WINDOW_BYTES

state = {}


class TwoPartError(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def _knock(door, pid=None):
    visit = socket.socket(socket.AF_UNIX)
    visit.connect(door)
    visit.sendall(b"%d\n" % (pid or os.getpid()))
    return visit


def echo(value):
    return value


async def echo_async(value):
    return value


def pid():
    return os.getpid()


def getenv(name):
    return os.environ.get(name)


def remember(key, value):
    state[key] = value


def recall(key):
    return state.get(key)


def throw(kind, *args):
    raise kind(*args)


def make_lock():
    return threading.Lock()


def make_unloadable():
    return Unloadable()


def make_bytes(size):
    return bytes(size)


def scribble_on(buffer):
    was = buffer.hex()
    ctypes.memset(buffer, 1, len(buffer))
    return was


def segfault():
    ctypes.string_at(0)


def leave(code):
    os._exit(code)


def hold(door):
    with _knock(door) as visit:
        visit.recv(1)
    return os.getpid()


async def hold_async(door):
    with _knock(door) as visit:
        visit.setblocking(False)
        try:
            await asyncio.get_running_loop().sock_recv(visit, 1)
        except asyncio.CancelledError:
            visit.send(b"cancelled")
            raise
    return os.getpid()


def spin(door):
    with socket.socket(socket.AF_UNIX) as visit:
        visit.connect(door)
        try:
            visit.sendall(b"%d\n" % os.getpid())  # inside, since an interrupt may follow at once
            while True:
                time.monotonic()
        finally:
            visit.send(b"cleaned up")


def hold_stubbornly(door):
    """Ignores every request to stop, wherever one lands."""
    while True:
        try:
            hold(door)
        except BaseException:
            threading.Event().wait()


def miss_a_signal(door, fifo):
    """As Python does with one that lands just before a blocking call."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
    with _knock(door):
        signal.sigwait([signal.SIGURG])
        fifo.write_text("missed")
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGURG])
        while True:
            pass


def sleep_in_c(microseconds):
    """Gives -1 at a signal, where Python's own calls would try again."""
    return ctypes.CDLL(None).usleep(microseconds)


def clean_up_in_c(door):
    try:
        spin(door)
    finally:
        state["usleep"] = sleep_in_c(300_000)


def wait_at_a_yield(door, clean_up_us):
    class FullWindow:
        def __reduce__(self):  # called once the generator is at its `yield`
            with _knock(door):
                return bytes, (bytes(STREAM_WINDOW_BYTES),)

    try:
        yield FullWindow()
    finally:
        state["usleep"] = clean_up_us and sleep_in_c(clean_up_us)


def close_before_hearing(door):
    """Starts a child, and hears of its interrupt only once it is being closed."""
    child = subprocess.Popen(["sleep", "60"])

    class FullWindow:
        def __reduce__(self):
            with _knock(door, child.pid):
                signal.sigwait([signal.SIGURG])
                return bytes, (bytes(STREAM_WINDOW_BYTES),)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
    try:
        yield FullWindow()
    finally:
        signal.raise_signal(signal.SIGURG)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGURG])


def stick_in_c(door):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])  # or a quick one could land first
    with _knock(door):
        sum(range(10**12))


async def block_the_loop(door):
    stick_in_c(door)


def start_sleeper():
    state["sleeper"] = subprocess.Popen(["sleep", "60"])


def sleeper_pid():
    return state["sleeper"].pid


def wait_for_sleeper(door):
    child = subprocess.Popen(["sleep", "60"])
    with _knock(door, child.pid):
        child.wait()


def flood(door):
    """Knocks from another thread once its reply has filled the pipe, and so is half written."""

    def knock_when_blocked():
        main = threading.main_thread().ident
        while sys._current_frames()[main].f_code.co_name != "send":
            time.sleep(0.001)
        _knock(door).recv(1)

    shared_buffers.MOST_OPEN = 0  # through the pipe, where a result can be cut off in the middle
    threading.Thread(target=knock_when_blocked, daemon=True).start()
    return bytes(200_000_000)


def hoard(size):
    state["hoard"] = b"x" * size
    return os.getpid()


def double_in_place(array):
    array *= 2
    return array


def double_then_die_once(array, folder):
    array *= 2
    if not (folder / "died").exists():
        (folder / "died").touch()
        os._exit(1)
    return array
