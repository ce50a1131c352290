"""Batched handlers. An item that is a path to a door makes its batch wait there."""

import asyncio
import fcntl
import os
import resource
import subprocess
import sys
from contextvars import ContextVar

import psutil

import yatta
from support import jobs

request_id = ContextVar("request_id", default="none")
state = {}


def _answer(items):
    for item in items:
        if type(item) is str and item.endswith("/door"):
            jobs.hold(item)
        elif item == "raise":
            raise LookupError("poison")
        elif item == "segfault":
            jobs.segfault()
    task = yatta.current_task()
    yatta.progress(len(items))
    return [_result(item, len(items), task) for item in items]


def _result(item, size, task):
    match item:
        case "fail alone":
            return ValueError(item)
        case "lock":
            return jobs.make_lock()
        case "about":
            return task.attempt, task.remaining_ms, request_id.get()
    return item, size


@yatta.batched(max_size=4)
def sized(items):
    return _answer(items)


@yatta.batched(max_size=4)
async def sized_async(items):
    return _answer(items)


@yatta.batched(max_size=8, split_on_failure=True)
def splitting(items):
    return _answer(items)


@yatta.batched(max_size=3, linger_ms=600_000)
def lingering(items):
    return _answer(items)


@yatta.batched(max_size=4, split_on_failure=True)
def first(items):
    return items[0]


@yatta.batched(max_size=4)
def spinning(doors):
    jobs.spin(doors[0])


def take_the_device():
    """A setup hook that fails if another worker holds this one's device."""
    state["worker"] = yatta.current_worker()
    state["device"] = open(os.environ["DEVICE"], "a")  # noqa: SIM115
    fcntl.flock(state["device"], fcntl.LOCK_EX | fcntl.LOCK_NB)


def take_the_device_with_an_engine():
    """The device is also held by a child, which is slow to die because it has much to free."""
    take_the_device()
    code = "import signal; held = b'x' * 300_000_000; print(flush=True); signal.pause()"
    state["engine"] = subprocess.Popen(
        [sys.executable, "-c", code], pass_fds=[state["device"].fileno()], stdout=subprocess.PIPE
    )
    state["engine"].stdout.readline()


def limit_address_space(more_mb):
    limit = psutil.Process().memory_info().vms + (more_mb << 20)
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))


@yatta.batched(max_size=1000)
def evaluated(expressions):
    return [eval(each) for each in expressions]


@yatta.batched(max_size=400)
def large(numbers):
    return [bytes([each]) * 300_000 for each in numbers]


@yatta.batched(max_size=2, split_on_failure=True)
async def side_by_side(items):
    """The poison strikes while every other batch in the worker is still running."""
    await asyncio.sleep(0.01 if "segfault" in items else 0.05)
    return _answer(items)


def whoami():
    worker = state["worker"]
    return worker.id, worker.index, worker.role, os.environ["DEVICE"], os.getpid()


def hold_stubbornly(door):
    jobs.hold_stubbornly(door)


def segfault():
    jobs.segfault()


def tokens(door):
    yield os.getpid()
    jobs.hold(door)
    yield "late"


@yatta.batched()
def last_values(tables):
    return [each.value[-1] for each in tables]
