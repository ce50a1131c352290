"""Handlers for the tests of streams, logs and context."""

import asyncio
import itertools
import logging
import os
import sqlite3
import threading
import time
from contextlib import closing
from contextvars import ContextVar

import yatta
from support.jobs import _knock, hold, segfault

log = logging.getLogger("shop.orders")
request_id = ContextVar("request_id", default="none")


def numbers(count):
    yield from range(count)


async def numbers_async(count):
    for number in range(count):
        yield number


def repeat(value, count):
    return itertools.repeat(value, count)


def endless(journal):
    try:
        for number in itertools.count():
            journal.write_text(str(number))
            yield number
    finally:
        time.sleep(0.01)  # long enough for a stray interrupt to land
        journal.with_suffix(".closed").touch()


async def endless_async(journal):
    try:
        for number in itertools.count():
            journal.write_text(str(number))
            yield number
    finally:
        await asyncio.sleep(0.01)
        journal.with_suffix(".closed").touch()


def one_then(function, *args):
    yield "first"
    yield function(*args)


def one_then_hold_then_crash(door):
    yield from range(3)
    hold(door)
    segfault()


def rows():
    with closing(sqlite3.connect(":memory:")) as db:
        for number in range(1000):
            yield db.execute("SELECT ?", [number]).fetchone()[0]


def invert(number):
    return 1 / number


def pid_for(_):
    return os.getpid()


def count_to(total):
    for done in range(1, total + 1):
        yatta.progress(done, total)
    return total


def introspect():
    task = yatta.current_task()
    return task.graph_id, task.handler, task.attempt, task.worker_id, task.remaining_ms


def attempt_that_survives():
    if yatta.current_task().attempt == 1:
        os._exit(1)
    return yatta.current_task().attempt


def chatter():
    log.debug("debug %s", "detail")
    log.info("info %d%%", 5, extra={"order": {"id": 7}, "lock": threading.Lock()})
    try:
        invert(0)
    except ZeroDivisionError:
        log.exception("failed")
    return log.isEnabledFor(logging.DEBUG)


def babble(door):
    with _knock(door):
        while True:
            log.warning("x" * 1000)


def whose_request():
    log.warning("working")
    return request_id.get()


async def whose_request_async():
    return whose_request()


def print_then_hold(door):
    print("last words", end="")
    hold(door)
