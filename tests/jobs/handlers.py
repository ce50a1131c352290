"""The handlers of the subsystem "work". Some write a ledger of when they began and ended."""

import asyncio
import fcntl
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
    return {1, 2}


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
    odd = {"raise": ValueError(), "give up": yatta.jobs.GiveUp(), "unstorable": {1}}
    return [odd.get(word, [word, len(items)]) for word in words]


async def meet(folder, count):
    """Returns once `count` jobs are running at once."""
    Path(folder, yatta.current_task().job_id).touch()
    while len(os.listdir(folder)) < count:
        await asyncio.sleep(0.01)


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
