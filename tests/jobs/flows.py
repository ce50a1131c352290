"""The workflows and steps of the subsystem "flows"."""

import asyncio
import contextlib
import logging
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

import yatta
from jobs import declared, handlers
from yatta.jobs import Flow, GiveUp, JobCancelledError, JobFailedError, job, workflow

DAY = 86_400_000
log = logging.getLogger("flows")


@dataclass
class Page:
    number: int


def double(value):
    return 2 * value


async def split(count: int) -> list[Page]:
    await asyncio.sleep(0)
    return [Page(number) for number in range(count)]


@yatta.batched()
def turn(pages: list[Page]) -> list[Page | Exception]:
    return [Page(-each.number) for each in pages]


def refuse(value):
    if value < 0:
        raise GiveUp(f"not {value}")
    return value


@job(max_attempts=1)
def needs(path):
    """Counts its runs, and fails until the file exists."""
    with open(f"{path}.runs", "a") as file:
        file.write(".")
    return Path(path).read_text()


def large(size):
    return "x" * size


@workflow
def book(flow: Flow, first: Page):
    pages = flow.run(split, 3)
    cover = flow.start(handlers.same, "cover")
    turned = flow.map(turn, [first, *pages])
    who = flow.options(priority=3, group="own").run(declared.whose)
    return [each.number for each in turned], cover.result(), who


@workflow
def tree(flow, depth):
    return 1 if not depth else sum(flow.map(tree, [depth - 1] * 3))


@workflow
def spine(flow, depth, ledger):
    return flow.run(spine, depth - 1, ledger) if depth else flow.run(handlers.hold, ledger)


@workflow
def chain(flow, length):
    return sum(flow.run(double, number) for number in range(length))


@workflow
def approval(flow, timeout_ms):
    heard = []
    for _ in range(2):
        try:
            heard.append(flow.receive("approved", timeout_ms))
        except TimeoutError:
            heard.append("late")
    return heard


@workflow
def slow(flow, days):
    log.warning("before")
    first = flow.run(double, 1)
    try:
        log.warning("between")
        flow.sleep(days * DAY)
    finally:
        log.warning("finally")
    return first + flow.run(double, 2)


@workflow
def mapped(flow, items, return_exceptions):
    return list(map(str, flow.map(refuse, items, return_exceptions=return_exceptions)))


@workflow
def forgetful(flow, value):
    flow.start(refuse, value)
    return "returned"


@workflow
def careless(flow, ledger):
    flow.start(handlers.hold, ledger)
    flow.receive("go")
    raise KeyError("bug")


@workflow
def undoing(flow, ledger):
    try:
        return flow.run(handlers.hold, ledger)
    except JobCancelledError:
        return flow.run(handlers.same, "undone")


@workflow
def order(flow, folder):
    flow.run(needs, f"{folder}/stock")
    try:
        paid = flow.run(needs, f"{folder}/charge")
    except JobFailedError as error:
        paid = flow.run(handlers.same, f"refunded after {error.job.attempts[0].error.type_name}")
    return paid, flow.run(shipping, folder)


@workflow
def shipping(flow, folder):
    return flow.run(needs, f"{folder}/ship")


@workflow
def deployed(flow, plan):
    """Takes the steps that the file lists, so that a test can change its code."""
    results = []
    for line in Path(plan).read_text().split():
        if line == "wait":
            flow.receive("go")
        else:
            name, _, value = line.partition(":")
            view = flow.options(name=name[1:]) if name[0] == "=" else flow
            step = {"double": double, "refuse": refuse}.get(name, handlers.same)
            results.append(view.run(step, str(uuid4()) if value == "random" else int(value)))
    return results


@job(backoff_ms=0, timeout_ms=500)
@workflow
def fragile(flow, folder):
    for number in range(6):
        flow.run(double, number)
        with contextlib.suppress(FileExistsError):
            os.mkdir(f"{folder}/{number}")
            time.sleep(60) if number == 5 else os.kill(os.getpid(), signal.SIGKILL)
    return os.getpid()


def visit(ledger, number):
    with open(f"{ledger}.steps", "a") as file:
        file.write(f"{yatta.current_task().job_id}\n")
    time.sleep(0.002)
    return number


@workflow
def stormy(flow, ledger, depth):
    """Its result is 21 if it is 2 deep, whatever is killed."""
    steps = flow.options(max_attempts=1000, backoff_ms=1)
    own = steps.start(visit, ledger, 1)
    flow.sleep(5)
    below = [steps.start(stormy, ledger, depth - 1) for _ in range(4 if depth else 0)]
    with contextlib.suppress(JobFailedError):
        steps.run(refuse, -1)
    return own.result() + sum(each.result() for each in below)


def letters():
    return {"all": set("zyxwvu")}


@workflow
def spelling(flow, given):
    return [list(given), flow.options(name="each").map(double, flow.run(letters)["all"])]


@workflow
def patient(flow, path):
    try:
        flow.run(needs, path)
    except JobFailedError:
        flow.sleep(1000)
        raise
    flow.sleep(DAY)


def stubborn(ledger):
    with contextlib.suppress(BaseException):
        handlers.hold(ledger)
    time.sleep(0.3)
    handlers._note(ledger, "stopped")


@workflow
def doomed(flow, ledger):
    flow.start(stubborn, ledger)
    flow.receive("fail")
    raise KeyError


@workflow
def compensating(flow, ledger):
    with contextlib.suppress(JobFailedError):
        flow.run(doomed, ledger)
    return flow.run(events, ledger)


def events(ledger):
    return [line.split()[0] for line in Path(ledger).read_text().splitlines()]


kept = []


@workflow
def misuse(flow, how):
    if how == "no handler":
        flow.run(len, [])
    if how == "called":
        flow.run(double(1))
    if how == "value":
        flow.run(double, {"flow": flow})
    if how == "unique":
        flow.options(unique="k")
    if how == "names":
        flow.options(name="x").start(double, 1)
        flow.options(name="x").start(double, 2)
    if how == "catch":
        with contextlib.suppress(BaseException):
            flow.sleep(1)
        with contextlib.suppress(BaseException):
            flow.run(double, 1)
    if how == "kept":
        kept.append(flow)
        flow.sleep(0)
        kept[0].run(double, 1)
    if how == "unstored":
        flow.run(handlers.unstorable)
    if how == "steps":
        flow.map(double, range(10**12))
    if how == "results":
        flow.map(large, [1_000_000] * 34)
