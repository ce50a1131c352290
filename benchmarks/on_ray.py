"""Trivial calls and large values on Ray: Yatta beside plain actors. Run by `make bench-ray`."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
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
PAYLOADS_KB = (200, 4_000, 32_000)
ECHOES = 10


class Plain:
    def increment(self, number: int) -> int:
        return number + 1

    def echo(self, value: bytes) -> bytes:
        return value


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


async def time_echoes(echo: Callable[[bytes], Awaitable[bytes]], kilobytes: int) -> Sample:
    value = b"\1" * (kilobytes * 1000)
    verify(await echo(value) == value)
    began = perf_counter()
    for _ in range(ECHOES):
        await echo(value)
    return {"ms": (perf_counter() - began) / ECHOES * 1000}


async def compare_payloads() -> None:
    launcher = yatta.ray.Launcher()
    async with yatta.create_runtime(launcher=launcher, cpu_workers=1, io_workers=0) as runtime:
        actor_class: Any = ray.remote(num_cpus=1, enable_task_events=False)(Plain)
        actor = actor_class.remote()
        for size in PAYLOADS_KB:
            measures = {
                "yatta": partial(time_echoes, partial(runtime.run, tasks.echo), size),
                "plain actor": partial(time_echoes, actor.echo.remote, size),
                "(plain actor, no payload)": partial(time_echoes, actor.echo.remote, 0),
            }
            samples: dict[str, list[Sample]] = {name: [] for name in measures}
            for _ in range(ROUNDS):
                for name, measure in measures.items():
                    samples[name].append(await measure())
            row = Row("{size:,} KB there and back on Ray", size, {}, higher_is_better=False)
            Console().print(tabulate(summarize(row, size, samples)))


async def compare_bursts() -> None:
    samples: dict[str, list[Sample]] = {"yatta": [], "plain actors": []}
    for _ in range(ROUNDS):
        samples["yatta"].append(await with_yatta())
        samples["plain actors"].append(await asyncio.to_thread(with_actors))
    row = Row("a burst of {size:,} trivial calls on Ray", CALLS, {})
    Console().print(tabulate(summarize(row, CALLS, samples)))


async def main() -> None:
    await compare_bursts()
    await compare_payloads()


if __name__ == "__main__":
    with Nodes():
        uvloop.run(main())
