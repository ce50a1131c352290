"""What a `Shared` costs, in time and in memory, and the joblib backend beside joblib's own."""

import asyncio
from functools import partial
from time import perf_counter

import psutil

from benchmarks import tasks
from benchmarks.pools import SUBJECT, open_yatta
from benchmarks.row import WORKERS, Row, Sample, meet_every_worker, verify
from benchmarks.rows.calls import latencies
from benchmarks.rows.values import an_array

_CALLS = 2_000
_READERS = 8
_TRIVIAL = "(a trivial call)"


async def shared_call(is_shared: bool, megabytes: int) -> Sample:
    import yatta

    async def burst() -> None:
        verify(set(await asyncio.gather(*(submit(*call) for _ in range(_CALLS)))) == {1})

    times = []
    with yatta.share(an_array(megabytes * 2**20)) as table:
        call = (tasks.second_of, table) if is_shared else (tasks.increment, 0)
        async with open_yatta(WORKERS) as submit:
            await meet_every_worker(submit)
            await burst()  # each worker imports NumPy as it loads the array
            for _ in range(_CALLS):
                began = perf_counter()
                verify(await submit(*call) == 1)
                times.append(perf_counter() - began)
            began = perf_counter()
            await burst()
            return latencies(times) | {"in a burst, µs": (perf_counter() - began) / _CALLS * 1e6}


def proportional_bytes() -> int:
    """The memory of this process and its descendants, with each shared page counted once."""
    host = psutil.Process()
    return sum(each.memory_full_info().pss for each in (host, *host.children(recursive=True)))


async def shared_memory(megabytes: int) -> Sample:
    """What the workers add is all of their memory, and the fork server's, as well as any copies."""
    import yatta

    with yatta.share(an_array(megabytes * 2**20)) as table:
        total = tasks.sum_of(table)
        alone = proportional_bytes()
        runtime = yatta.create_runtime(cpu_workers=_READERS, io_workers=0, preload=["numpy"])
        async with runtime:
            verify(await runtime.broadcast(tasks.sum_of, table) == [total] * _READERS)
            added_mb = (proportional_bytes() - alone) / 2**20
    return {"% of the array": 100 * added_mb / megabytes, "MB": added_mb}


def small_tasks(backend: str, count: int) -> Sample:
    import joblib

    import yatta

    yatta.joblib.register()
    increment = joblib.delayed(tasks.increment)
    for _ in range(2):  # the first starts the workers
        began = perf_counter()
        results = joblib.Parallel(WORKERS, backend=backend)(map(increment, range(count)))
        elapsed = perf_counter() - began
        verify(results == list(range(1, count + 1)))
    return {"tasks/s": count / elapsed}


async def through_joblib(backend: str, count: int) -> Sample:
    return await asyncio.to_thread(small_tasks, backend, count)


ROWS = {
    "joblib": Row(
        "{size:,} small tasks through joblib",
        50_000,
        {SUBJECT: partial(through_joblib, "yatta"), "loky": partial(through_joblib, "loky")},
    ),
    "shared-call": Row(
        "one call at a time, with a {size:,} MB Shared array",
        1_024,
        {SUBJECT: partial(shared_call, True), _TRIVIAL: partial(shared_call, False)},
        higher_is_better=False,
        baseline=_TRIVIAL,
    ),
    "shared-memory": Row(
        "the memory that eight workers add to a {size:,} MB Shared array",
        1_024,
        {SUBJECT: shared_memory},
        higher_is_better=False,
    ),
}
