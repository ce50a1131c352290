"""The handlers of the subsystem "work". Some write a ledger of when they began and ended."""

import asyncio
import ctypes
import fcntl
import logging
import os
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import yatta


def echo(*args, **kwargs):
    return [args, kwargs]


def same(value):
    return value


def sleep(seconds):
    time.sleep(seconds)


def nap(_):
    time.sleep(0.002)


def identity():
    task = yatta.current_task()
    return task.job_id, task.attempt, task.worker_id, task.remaining_ms


def unstorable():
    return [1j]


def numbers():
    yield 1


def fail_until(attempt):
    if yatta.current_task().attempt < attempt:
        raise KeyError(f"attempt {yatta.current_task().attempt}")
    return attempt


def give_up():
    raise yatta.jobs.GiveUp("no such order")


def crash_once():
    if yatta.current_task().attempt == 1:
        os.kill(os.getpid(), signal.SIGKILL)


def kill_host():
    os.kill(int(os.environ["HOST_PID"]), signal.SIGKILL)
    time.sleep(60)


@yatta.batched(max_size=8)
def batched(items):
    """Each item is a ledger and a word, which may be an order."""
    ledger, words = items[0][0], [word for _, word in items]
    with _recorded(ledger):
        if "crash" in words:
            os.kill(os.getpid(), signal.SIGKILL)
        if "hold" in words:
            hold(ledger)
    odd = {"raise": ValueError(), "give up": yatta.jobs.GiveUp(), "unstorable": 1j}
    return [odd.get(word, [word, len(items)]) for word in words]


async def meet(folder, count):
    """Returns once `count` jobs are running at once."""
    Path(folder, yatta.current_task().job_id).touch()
    while len(os.listdir(folder)) < count:
        await asyncio.sleep(0.01)


async def hold_async(ledger):
    with _recorded(ledger):
        while not os.path.exists(f"{ledger}.go"):
            await asyncio.sleep(0.01)
    return os.getpid()


async def segfault_after(ledger, count):
    """Crashes once `count` jobs have begun, as the ledger shows."""
    while Path(ledger).read_text().count("began") < count:
        await asyncio.sleep(0.01)
    _note(ledger, "crashed")
    ctypes.string_at(0)


async def doze(ledger, seconds):
    with _recorded(ledger):
        await asyncio.sleep(seconds)


async def pid():
    return os.getpid()


def decline(order):
    logging.getLogger("shop").warning("charging")
    raise ValueError(f"the card for order {order} was declined\nERROR forged")


def take_turn(database, turn):
    if turn < 3:
        queue = yatta.jobs.JobQueue(database).blocking.options(unique="turns")
        queue.enqueue(yatta.ref("work", "take_turn"), database, turn + 1)
    return turn


def wait_for(database, job_id, ledger):
    with _recorded(ledger):
        return yatta.jobs.JobQueue(database).blocking.wait(job_id)


def wait_for_child(database):
    queue = yatta.jobs.JobQueue(database).blocking
    return queue.wait(queue.enqueue(yatta.ref("work", "same"), 42).id)


async def await_child(database):
    queue = yatta.jobs.JobQueue(database)
    return await queue.wait((await queue.enqueue(yatta.ref("work", "same"), 42)).id)


def wait_for_own_follower(database):
    queue = yatta.jobs.JobQueue(database).blocking
    return queue.wait(queue.options(unique="key").enqueue(yatta.ref("work", "same"), 42).id)


async def await_job(database, job_id):
    return await yatta.jobs.JobQueue(database).wait(job_id)


async def block_the_loop(ledger):
    while "began" not in Path(ledger).read_text():
        await asyncio.sleep(0.01)
    if yatta.current_task().attempt == 1 and not os.path.exists(f"{ledger}.go"):
        Path(f"{ledger}.go").touch()
        time.sleep(600)


@yatta.batched(max_size=32, linger_ms=600_000)
def lingering(items):
    return items


@yatta.batched(max_size=32, split_on_failure=True)
def picky(items):
    if "crash" in items:
        os.kill(os.getpid(), signal.SIGKILL)
    if "raise" in items:
        raise ValueError("a bad item")
    return items


def _note(ledger, event):
    task = yatta.current_task()
    with open(ledger, "a") as file:
        file.write(f"{event} {task.job_id} {task.attempt} {os.getpid()}\n")


@contextmanager
def _recorded(ledger):
    _note(ledger, "began")
    try:
        yield
    finally:
        _note(ledger, "ended")


def note(ledger):
    with _recorded(ledger):
        pass


def hold(ledger, is_stubborn=False):
    """Runs until there is a file named like the ledger, with ".go" added."""
    if is_stubborn:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
    with _recorded(ledger):
        yatta.progress(1, 2)
        while not os.path.exists(f"{ledger}.go"):
            time.sleep(0.005)
    return yatta.current_task().attempt


def hold_each(ledger):
    """Like `hold`, but each attempt waits for a file of its own."""
    attempt = yatta.current_task().attempt
    with _recorded(ledger):
        while not os.path.exists(f"{ledger}.go{attempt}"):
            time.sleep(0.005)
    return attempt


def hang(ledger):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
    with _recorded(ledger):
        time.sleep(600)


def hold_then_return(ledger, value):
    hold(ledger)
    return value


def quick_unless(ledger):
    if ledger:
        hold(ledger)


def exclusive(item):
    """Holds a lock, which ends with its process, to show whether two attempts ever overlap."""
    ledger, number, seconds = item
    with open(f"{ledger}.locks", "a") as locks:
        try:
            fcntl.lockf(locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, number)
        except OSError:
            _note(ledger, "overlapped")
        with _recorded(ledger):
            time.sleep(seconds)
