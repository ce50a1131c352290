"""What is measured. Each function takes one sample from a server that is already warm."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from random import Random
from statistics import median
from time import perf_counter

from benchmarks.models.load import Client, wrk
from benchmarks.models.model import BATCH_SIZE, RAISES, SEGFAULTS, TEXT, Predict, Settings
from benchmarks.report import number

CONNECTIONS = 64
FIRST_POISON = 100  # early, so that the shortest sample has one

Sample = dict[str, float]


@dataclass(frozen=True)
class Trial:
    port: int
    settings: Settings
    seconds: int
    capacity: float  # texts a second, in the bare loop


def bare_loop(predict: Predict, seconds: float) -> float:
    """Texts a second, in full batches, with no server."""
    batch, done, began = [TEXT] * BATCH_SIZE, 0, perf_counter()
    while (elapsed := perf_counter() - began) < seconds:
        done += len(predict(batch))
    return done / elapsed


async def throughput(trial: Trial) -> Sample:
    rate, _ = await wrk(trial.port, CONNECTIONS, trial.seconds)
    return {"value": rate}


async def latency(trial: Trial) -> Sample:
    _, median_ms = await wrk(trial.port, 1, trial.seconds)
    return {"value": median_ms}


async def overload(trial: Trial) -> Sample:
    """Poisson arrivals that never wait for results. Counting begins once the queue is full."""
    deadline_s, random, succeeded = trial.settings.deadline_ms / 1000, Random(0), 0
    due_at = perf_counter()
    begins_at = due_at + 2 * deadline_s
    ends_at = begins_at + trial.seconds

    async def request() -> None:
        nonlocal succeeded
        sent_at = perf_counter()
        # A late answer is waited for, so that the connection can be used again.
        if await client.post(TEXT, 2 * deadline_s):
            now = perf_counter()
            succeeded += begins_at <= now < ends_at and now - sent_at <= deadline_s

    with closing(Client(trial.port)) as client:
        async with asyncio.TaskGroup() as group:
            while (due_at := due_at + random.expovariate(3 * trial.capacity)) < ends_at:
                if (early_s := due_at - perf_counter()) > 0:
                    await asyncio.sleep(early_s)
                group.create_task(request())
    return {"value": 100 * succeeded / trial.seconds / trial.capacity}


async def faults(poison: str, period: int, trial: Trial) -> Sample:
    sample = {"poisonous": 0.0, "others": 0.0, "failed": 0.0, "slowest_s": 0.0}
    numbers, ends_at = itertools.count(), perf_counter() + trial.seconds
    timeout_s = trial.settings.deadline_ms / 1000

    async def connection() -> None:
        with closing(Client(trial.port)) as client:
            while (sent_at := perf_counter()) < ends_at or not sample["poisonous"]:
                if next(numbers) % period == FIRST_POISON:
                    sample["poisonous"] += 1
                    await client.post(poison, timeout_s)
                    continue
                failed = await client.post(TEXT, timeout_s) is None
                sample["others"] += 1
                sample["failed"] += failed
                sample["slowest_s"] = max(sample["slowest_s"], perf_counter() - sent_at)

    await asyncio.gather(*(connection() for _ in range(CONNECTIONS)))
    return sample


def spread(samples: list[Sample]) -> str:
    values = [each["value"] for each in samples]
    extremes = f" ({number(min(values))} to {number(max(values))})" if len(values) > 1 else ""
    return number(median(values)) + extremes


def failures(samples: list[Sample]) -> str:
    [sample] = samples
    return (
        "{failed:,.0f} of {others:,.0f}, for {poisonous:.0f} at fault; "
        "the slowest took {slowest_s:.1f} s"
    ).format_map(sample)


@dataclass(frozen=True)
class Row:
    title: str
    measure: Callable[[Trial], Awaitable[Sample]]
    describe: Callable[[list[Sample]], str] = spread
    repeated: bool = False  # in every round, and not only in the last
    real: bool = True
    workers: int = 1
    deadline_ms: int = 15_000
    wait_ms: int = 10
    bounded: bool = False  # each server is told to queue no more than half a deadline's work


ROWS = {
    "real": Row("the real model, 64 connections, requests/s", throughput, repeated=True),
    "latency": Row("the real model, one connection, ms", latency, repeated=True, wait_ms=1),
    "trivial": Row(
        "a trivial model, 64 connections, requests/s",
        throughput,
        repeated=True,
        real=False,
        wait_ms=1,
    ),
    "overload": Row(
        "three times capacity, a 1 s deadline: % of capacity that succeeds",
        overload,
        deadline_ms=1000,
    ),
    "bounded": Row(
        "the same, with queues bounded to 0.5 s", overload, deadline_ms=1000, bounded=True
    ),
    "raises": Row(
        "1 input in 200 raises: other requests that fail", partial(faults, RAISES, 200), failures
    ),
    # mosec shuts down when its only worker dies, so every server gets two.
    "segfaults": Row(
        "1 input in 5 000 segfaults, two workers: other requests that fail",
        partial(faults, SEGFAULTS, 5000),
        failures,
        workers=2,
    ),
}
