"""Handlers for the tests.

A `door` is the path of a Unix socket on which the test listens (see door.py). A handler that takes
one connects to it once it has begun, so the test can wait for that instead of sleeping.
"""

import asyncio
import contextlib
import ctypes
import importlib.util
import logging
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from os.path import basename  # noqa: F401  (imported, and so not a handler)

import yatta
from yatta._task_context import find_context
from yatta._wire import shared_buffers
from yatta._wire.frames import STREAM_WINDOW_BYTES

state = {}


class TwoPartError(Exception):
    """An exception whose `__init__` does not accept its own `args`, so pickle cannot load it."""

    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


class Unloadable:
    """Pickles without trouble, but fails to unpickle."""

    def __reduce__(self):
        return int, ("not a number",)


def _knock(door, pid=None):
    """Tell the test that this point has been reached, by connecting and sending a pid."""
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(door)
    connection.sendall(b"%d\n" % (pid or os.getpid()))
    return connection


def apply(function, *args):
    return function(*args)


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


def look_up(key):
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
    """Overwrites a buffer as native code might, and returns what it held before."""
    was = buffer.hex()
    ctypes.memset(buffer, 1, len(buffer))
    return was


def segfault():
    ctypes.string_at(0)


def leave(code):
    os._exit(code)


def hold(door):
    """Blocks until the test releases it."""
    with _knock(door) as connection:
        connection.recv(1)
    return os.getpid()


async def hold_async(door):
    """Waits until the test releases it, and tells the test if it is cancelled."""
    with _knock(door) as connection:
        connection.setblocking(False)
        try:
            await asyncio.get_running_loop().sock_recv(connection, 1)
        except asyncio.CancelledError:
            connection.send(b"cancelled")
            raise
    return os.getpid()


def spin(door):
    """Loops in Python until it is interrupted, and then tells the test that it cleaned up."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(door)
        try:
            # This is inside the `try` because the interrupt may follow at once.
            connection.sendall(b"%d\n" % os.getpid())
            while True:
                time.monotonic()
        finally:
            connection.send(b"cleaned up")


def hold_stubbornly(door):
    """Ignores every request to stop, wherever one lands."""
    while True:
        try:
            hold(door)
        except BaseException:
            threading.Event().wait()


def miss_a_signal(door, fifo):
    """Swallows the first interrupt signal, as Python does just before a blocking call."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
    with _knock(door):
        signal.sigwait([signal.SIGURG])
        fifo.write_text("missed")
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGURG])
        while True:
            pass


def sleep_in_c(microseconds):
    """Returns -1 if a signal cuts the sleep short. Python's own calls would retry."""
    return ctypes.CDLL(None).usleep(microseconds)


def clean_up_in_c(door):
    """Sleeps in C while it cleans up, to record whether a second signal arrives."""
    try:
        spin(door)
    finally:
        state["usleep"] = sleep_in_c(300_000)


def wait_at_a_yield(door, clean_up_us):
    """Yields an item that fills the stream's window, so it stays paused at its `yield`."""

    class FullWindow:
        def __reduce__(self):  # called once the generator is at its `yield`
            with _knock(door):
                return bytes, (bytes(STREAM_WINDOW_BYTES),)

    try:
        yield FullWindow()
    finally:
        state["usleep"] = clean_up_us and sleep_in_c(clean_up_us)


def close_before_hearing(door):
    """Starts a child, and receives its interrupt signal only while it is being closed."""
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
    """Runs a call into C that no interrupt can stop."""
    # The signal is blocked because a quick interrupt could land before the call has begun.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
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
    """Connects to the door once its reply has filled the ring, and so is half written."""

    def knock_when_blocked():
        while replies.write(b""):
            time.sleep(0.001)
        _knock(door).recv(1)

    replies = find_context().send.__self__._replies
    # This forces the result through the ring, where it can be cut off in the middle.
    shared_buffers.MAX_OPEN = 0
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


def make_pipe():
    return multiprocessing.Pipe()


def import_and_get(module, name):
    return getattr(importlib.import_module(module), name)


def import_and_call(module, name):
    return import_and_get(module, name)()


def import_and_yield(module, name):
    yield import_and_call(module, name)


def chatter(door, how):
    """Spends nearly all of its time inside Yatta's own code."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(door)
        try:
            connection.sendall(b"%d\n" % os.getpid())
            while True:
                yatta.progress(1) if how == "progress" else logging.getLogger("chatter").error("Hi")
        finally:
            connection.send(b"cleaned up")


async def wait_then_tidy_up():
    try:
        state["waiting"] = state.get("waiting", 0) + 1
        await asyncio.Event().wait()
    finally:
        time.sleep(0.002)
        state["waiting"] -= 1


async def name_pool():
    yield yatta.current_task().graph_id


def call_a_runtime():
    yatta.create_runtime().submit(abs, 1)


def allocate_for_ever(how):
    """It never returns to Python, or leaves that to a child."""
    if how == "child":
        subprocess.run(
            [sys.executable, "-c", "list(map(b'x'.__mul__, [2**20] * 4000))"],
            check=False,
            start_new_session=True,
        )
    else:
        list(map(b"x".__mul__, [2**20] * 4000))


def hoard_100_mb():
    hoard(100 * 2**20)


def try_imports_for_ever(door):
    with _knock(door):
        while True:
            with contextlib.suppress(ImportError):
                importlib.import_module("not_installed")


def import_lazily(name):
    spec = importlib.util.find_spec(name)
    spec.loader = importlib.util.LazyLoader(spec.loader)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.PID


def mostly_quick(number, door=None):
    """It becomes known as quick, and is then prefetched, whatever it goes on to do."""
    if door == "crash":
        os._exit(1)
    if door:
        hold(door)
    return number if number % 3 else [number]


def wrap_the_interrupt(door):
    try:
        spin(door)
    except BaseException as error:
        raise RuntimeError("the library gave up") from error


async def fail_in_a_task_group(number):
    async def divide():
        return 1 // number

    async with asyncio.TaskGroup() as group:
        task = group.create_task(divide())
    return task.result()


class FreedAtTheDoor:
    """Once it has crossed, freeing it blocks until the test releases it."""

    def __init__(self, door):
        self.door, self.pid = door, os.getpid()

    def __del__(self):
        if os.getpid() != self.pid:
            hold(self.door)


async def await_a_task_that_holds(door):
    await asyncio.create_task(hold_async(door))


async def yield_after_holding(door):
    yield await hold_async(door)


def read_in_c_with_the_gil(door, fifo):
    """It gives -1 if a signal cuts the wait short. Unlike `read`, `poll` is never restarted."""
    descriptor = os.open(fifo, os.O_RDWR)
    waiting = (ctypes.c_int * 2)(descriptor, 1)
    with _knock(door):
        return ctypes.PyDLL(None).poll(waiting, 1, -1)
