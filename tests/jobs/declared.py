"""The handlers of the subsystem "declared", which have options of their own."""

import asyncio
import os
import signal
import time
from contextvars import ContextVar

import yatta
from jobs import handlers
from yatta.jobs import Later, Limit, job

tenant = ContextVar("tenant", default=None)
ERRORS = {"reset": ConnectionResetError, "key": KeyError, "exit": SystemExit}


def report(job_id):
    return job_id, tenant.get()


@job(max_attempts=3, backoff_ms=0, timeout_ms=300, retry_on=ConnectionError, on_failure=report)
def misbehave(how):
    if how == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "hang":
        time.sleep(60)
    raise ERRORS[how]


@job(on_failure=yatta.ref("declared", "fail_again"), max_attempts=1)
def fail_again(_):
    raise KeyError


@job(on_failure=handlers.same, max_attempts=1)
def fail_for_another_subsystem():
    raise KeyError


@job
def plain():
    raise KeyError


def whose():
    return tenant.get()


def _is_first(path):
    return not os.path.exists(path) and not os.mkdir(path)


@job(max_attempts=1, on_failure=report)
def later(path, ms):
    if _is_first(path):
        raise Later(ms)
    return yatta.current_task().attempt


async def later_async(path, ms):
    return later(path, ms)


@yatta.batched()
@job(max_attempts=1)
def later_together(paths):
    if any([_is_first(each) for each in paths]):  # noqa: C419
        raise Later(0)
    return [yatta.current_task().attempt] * len(paths)


async def _visit(log, label, seconds):
    with open(log, "a", buffering=1) as file:
        file.write(f"+ {label} {time.time()}\n")
        await asyncio.sleep(seconds)
        file.write(f"- {label} {time.time()}\n")


CAPPED = Limit("capped", running=3, per_group=2)
IN_ORDER = Limit("in order", ordered=True)


async def free(log, label, seconds=0):
    await _visit(log, label, seconds)


@job(limit=CAPPED)
async def capped(log, label, seconds=0.02):
    await _visit(log, label, seconds)


@job(limit=CAPPED)
async def also_capped(log, label, seconds=0.02):
    await _visit(log, label, seconds)


@job(limit=Limit("stubborn", running=1))
def stubborn(ledger):
    return handlers.hold(ledger)


@job(limit=Limit("paced", rate=2, per_ms=60_000))
def paced(value):
    return value


@job(limit=IN_ORDER, backoff_ms=40)
async def in_order(log, label, failures=0):
    await _visit(log, label, 0.005)
    if yatta.current_task().attempt <= failures:
        raise KeyError


@job(limit=IN_ORDER)
async def also_in_order(log, label):
    await _visit(log, label, 0.005)
