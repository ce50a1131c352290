"""A million calls of each ending leave no object, reference or memory behind."""

import asyncio
import os
from collections import Counter

import pytest

import yatta
from support import jobs
from support.usage import usage
from yatta._core import states

pytestmark = pytest.mark.timeout(600)

ROUNDS, CALLS = 250, 4000
VALUE = {"numbers": [1000, 1.5], "text": "é" * 3, "pair": (b"ab", None)}


async def results(runtime, door):
    return [runtime.submit(jobs.echo, VALUE) for _ in range(CALLS)]


async def errors(runtime, door):
    return [runtime.submit(jobs.throw, KeyError, "key") for _ in range(CALLS)]


async def behind_a_held_call(runtime, door, **options):
    held, visitor = runtime.submit(jobs.hold, door.path), await door.arrival()
    calls = [runtime.options(**options).submit(jobs.echo, VALUE) for _ in range(CALLS)]
    return held, visitor, calls


async def timeouts(runtime, door):
    held, visitor, calls = await behind_a_held_call(runtime, door, timeout_ms=1)
    await asyncio.wait(calls)
    visitor.release()
    await held
    return calls


async def cancellations(runtime, door):
    held, visitor, calls = await behind_a_held_call(runtime, door)
    for call in calls:
        call.cancel()
    visitor.release()
    await held
    return calls


async def crashes(runtime, door):
    held, visitor, calls = await behind_a_held_call(runtime, door)
    visitor.kill()
    await asyncio.gather(held, return_exceptions=True)
    return calls


@pytest.mark.parametrize(
    ("make_calls", "ending"),
    [
        (results, dict),
        (errors, KeyError),
        (timeouts, yatta.TaskTimeoutError),
        (cancellations, asyncio.CancelledError),
        (crashes, yatta.WorkerCrashError),
    ],
)
async def test_a_million_calls_leak_nothing(start, door, make_calls, ending):
    runtime = await start(max_queue=2 * CALLS, task_timeout_ms=0)

    async def one_round():
        outcomes = await asyncio.gather(*await make_calls(runtime, door), return_exceptions=True)
        assert Counter(map(type, outcomes)) == {ending: CALLS}

    async def usages():
        await runtime.run(os.getpid)  # so that the last round's callbacks have been freed
        return usage(VALUE, *VALUE.values(), *states.TaskState), await runtime.run(usage)

    for _ in range(3):
        await one_round()
    before = await usages()
    for _ in range(ROUNDS):
        await one_round()
    for old, new in zip(before, await usages(), strict=True):
        # One leaked object, reference or 16 bytes for each call would be far more than these.
        assert new[0] - old[0] < 20_000
        assert new[1] - old[1] < 12 * 2**20
        assert abs(new[2] - old[2]) < 20_000
