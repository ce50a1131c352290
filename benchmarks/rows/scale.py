"""Yatta against itself: what should stay flat."""

import asyncio
import gc
import time
from functools import partial
from time import process_time
from typing import Any

import psutil

from benchmarks import tasks
from benchmarks.pools import open_yatta
from benchmarks.row import WORKERS, Row, Sample
from benchmarks.rows.calls import time_burst


async def queued(fate: str, share: int, size: int) -> Sample:
    """The host's own CPU time, from the first call to the last outcome."""
    import yatta

    calls = size // share + 1
    options: dict[str, Any] = {"cpu_workers": WORKERS, "io_workers": 0, "max_queue": 2 * calls}
    async with yatta.create_runtime(**options, drain_timeout_ms=0) as runtime:
        await time_burst(runtime.submit, tasks.increment, min(calls, 1000))
        if fate != "finish":
            for _ in range(WORKERS):
                runtime.submit(time.sleep, 600).add_done_callback(asyncio.Future.exception)
        caller = runtime.options(timeout_ms=1 if fate == "expire" else 30_000)
        gc.collect()
        began = process_time()
        futures = [caller.submit(tasks.increment, n) for n in range(calls)]
        for future in futures if fate == "cancel" else reversed(futures):
            if fate == "cancel":
                future.cancel()
            elif not future.done():  # the last comes first, so there are few waits
                await asyncio.wait([future])
        for future in futures:
            if not future.cancelled():
                future.exception()
        return {"µs per task": (process_time() - began) / calls * 1e6}


class Quiet:
    """A host, a link and a future that do nothing, so that the core alone is timed."""

    pid, lag_s = 1, 0.0

    def spawn(self, worker: object) -> "Quiet":
        return self

    def _nothing(self, *_: object) -> None:
        pass

    send = ping = mount = wake_at = defer = idle = done = set_result = _nothing


async def core_alone(workers: int, calls: int) -> Sample:
    from yatta._core.core import Core
    from yatta._core.model import Pool, Route, SubsystemState, Task
    from yatta._core.policy import Policy
    from yatta._wire.specs import MountSpec, WorkerNeeds

    quiet: Any = Quiet()
    core = Core(
        quiet, max_queue=calls, max_queue_bytes=2**40, mount_timeout_s=60, drain_timeout_s=10
    )
    pool = Pool("cpu", "cpu-pool", [WorkerNeeds()] * workers)
    route = Route(SubsystemState("bench", Policy(), pool, MountSpec("bench")), "increment")
    core.add(route.subsystem, quiet, 0.0)
    for worker in pool.workers:
        core.pong(worker)
        core.after_replies(worker, 0.0)
        core.mounted(worker, {}, 0.0)
        core.after_replies(worker, 0.0)
    scheduler, began = core.scheduler, process_time()
    for _ in range(calls):
        scheduler.accept(Task(route, b"", quiet), 0.0)
    while scheduler.active:
        for worker in pool.workers:
            for task in list(worker.tasks.values())[:16]:
                scheduler.finish(worker, task, 0.0, 1e-6)
                scheduler.settle(task, "ok", None)
            core.after_replies(worker, 0.0)
            core.dispatch(0.0)
    return {"µs per task": (process_time() - began) / calls * 1e6}


async def host_memory(calls: int) -> Sample:
    resident = []
    async with open_yatta(WORKERS) as submit:
        for _ in range(100):
            await time_burst(submit, tasks.increment, calls // 100)
            resident.append(psutil.Process().memory_info().rss / 1e6)
    return {"MB at the end": resident[-1], "MB after a tenth": resident[9]}


ROWS = {
    **{
        fate: Row(
            f"{{size:,}} queued tasks that {verb}",
            100_000,
            {"yatta": partial(queued, fate, 1), "(a tenth as many)": partial(queued, fate, 10)},
            higher_is_better=False,
            baseline="(a tenth as many)",
        )
        for fate, verb in {"finish": "run", "expire": "expire", "cancel": "are cancelled"}.items()
    },
    "core": Row(
        "the core alone, 32 workers",
        100_000,
        {"yatta": partial(core_alone, 32), "(2 workers)": partial(core_alone, 2)},
        higher_is_better=False,
        baseline="(2 workers)",
    ),
    "memory": Row(
        "the host's memory over {size:,} tasks",
        1_000_000,
        {"yatta": host_memory},
        higher_is_better=False,
    ),
}
