"""A burst of trivial calls on a Ray cluster: Yatta beside plain actors. Run by `make bench-ray`."""

import asyncio
from time import perf_counter, process_time
from typing import Any

import ray
import uvloop
from rich.console import Console

import yatta
from benchmarks import tasks
from benchmarks.report import summarize, tabulate
from benchmarks.row import WORKERS, Row, Sample, verify
from benchmarks.rows.calls import time_burst
from cluster.nodes import Nodes

CALLS = 10_000
ROUNDS = 5


class Plain:
    def increment(self, number: int) -> int:
        return number + 1


async def with_yatta() -> Sample:
    launcher = yatta.ray.Launcher()
    async with yatta.create_runtime(
        launcher=launcher, cpu_workers=WORKERS, io_workers=0
    ) as runtime:
        await time_burst(runtime.submit, tasks.increment, CALLS // 5)
        cpu_s = process_time()
        return _sample(await time_burst(runtime.submit, tasks.increment, CALLS), cpu_s)


def with_actors() -> Sample:
    actor_class: Any = ray.remote(num_cpus=1, enable_task_events=False)(Plain)
    actors = [actor_class.remote() for _ in range(WORKERS)]
    for calls in (CALLS // 5, CALLS):
        began, cpu_s = perf_counter(), process_time()
        results = ray.get([actors[n % WORKERS].increment.remote(n) for n in range(calls)])
        verify(results == list(range(1, calls + 1)))
    return _sample(perf_counter() - began, cpu_s)


def _sample(seconds: float, cpu_s: float) -> Sample:
    return {
        "calls/s": CALLS / seconds,
        "host CPU, µs per call": (process_time() - cpu_s) / CALLS * 1e6,
    }


async def main() -> None:
    samples: dict[str, list[Sample]] = {"yatta": [], "plain actors": []}
    for _ in range(ROUNDS):
        samples["yatta"].append(await with_yatta())
        samples["plain actors"].append(await asyncio.to_thread(with_actors))
    row = Row("a burst of {size:,} trivial calls on Ray", CALLS, {})
    Console().print(tabulate(summarize(row, CALLS, samples)))


if __name__ == "__main__":
    with Nodes():
        uvloop.run(main())
