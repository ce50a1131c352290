"""How much of one worker's time ends in a result, under Poisson arrivals and a deadline."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from math import log
from random import Random
from time import perf_counter
from typing import Any

from benchmarks.faults import pools
from benchmarks.overload import tasks

MEAN_S = 0.05
DEADLINE_S = 1.0
IO_CONCURRENCY = 10

Call = Callable[[float], Awaitable[object]]  # (the task's run time)

PEERS = {
    "pebble": pools.open_pebble,
    "anyio": pools.open_anyio,
    "ProcessPoolExecutor": pools.open_executor,
}
RUN_TIMES: dict[str, Callable[[Random], float]] = {
    "fixed": lambda _: MEAN_S,
    "exponential": lambda random: random.expovariate(1 / MEAN_S),
    "log-normal": lambda random: random.lognormvariate(log(MEAN_S) - 0.75**2 / 2, 0.75),
}


@dataclass(frozen=True)
class Scenario:
    load: float  # as a multiple of capacity
    run_times: str = "fixed"
    kind: str = "plain"  # or "stuck", "io" or "http"


async def measure(pool: str, scenario: Scenario, seconds: float) -> dict[str, float]:
    places = IO_CONCURRENCY if scenario.kind == "io" else 1
    async with _open(pool, scenario.kind) as call:
        if scenario.kind == "http":
            async with _over_http(call) as request:
                return await _offer(request, scenario, places, seconds)
        return await _offer(call, scenario, places, seconds)


async def _offer(call: Call, scenario: Scenario, places: int, seconds: float) -> dict[str, float]:
    random, useful_s, calls = Random(0), 0.0, []

    async def attempt(run_s: float) -> None:
        nonlocal useful_s
        with suppress(Exception):
            await call(run_s)
            useful_s += run_s * (perf_counter() < ends_at)

    due_at = perf_counter()
    ends_at = due_at + seconds
    while (due_at := due_at + random.expovariate(scenario.load * places / MEAN_S)) < ends_at:
        await asyncio.sleep(due_at - perf_counter())
        calls.append(asyncio.create_task(attempt(RUN_TIMES[scenario.run_times](random))))
    # One call at a time from here on, until one has taken less than two run times.
    while (began := perf_counter()) < ends_at + 10 * DEADLINE_S:
        with suppress(Exception):
            await call(MEAN_S)
            if perf_counter() - began < 2 * MEAN_S:
                break
    await asyncio.gather(*calls)
    return {"share": useful_s / places / seconds, "recovery_s": max(began - ends_at, 0)}


@asynccontextmanager
async def _open(pool: str, kind: str) -> AsyncIterator[Call]:
    function: Any = {"stuck": tasks.work_in_c, "io": tasks.work_async}.get(kind, tasks.work)
    if pool in PEERS:
        peer = await PEERS[pool](1, tasks.slow_setup if kind == "stuck" else None)
        await peer(function, (0.0,), None)
        yield lambda run_s: peer(function, (run_s,), DEADLINE_S)
        return
    import yatta

    options: dict[str, Any] = {"cpu_workers": 1, "io_workers": 0}
    if kind == "io":
        options = {"cpu_workers": 0, "io_workers": 1, "io_concurrency": IO_CONCURRENCY}
    elif kind == "stuck":
        # Every task that is cut off costs its worker, and a new `setup`.
        subsystem = yatta.define_subsystem("tasks", tasks, setup="slow_setup", on_timeout="kill")
        options["subsystems"] = [subsystem]
    async with yatta.create_runtime(task_timeout_ms=DEADLINE_S * 1000, **options) as runtime:
        yield lambda run_s: runtime.run(function, run_s)


@asynccontextmanager
async def _over_http(call: Call) -> AsyncIterator[Call]:
    """A Starlette route on uvicorn that makes the call, and a client with a connection for each."""
    import uvicorn
    from starlette.applications import Starlette
    from starlette.requests import Request
    from starlette.responses import Response
    from starlette.routing import Route

    async def route(request: Request) -> Response:
        await call(request.path_params["run_s"])
        return Response()

    async def request(run_s: float) -> None:
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writer.write(b"GET /%f HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n" % run_s)
        reply = await reader.read()
        writer.close()
        if not reply.startswith(b"HTTP/1.1 200"):
            raise ConnectionError(reply)

    app = Starlette(routes=[Route("/{run_s:float}", route)])
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical"))
    listener = socket.create_server(("127.0.0.1", 0))
    serving = asyncio.create_task(server.serve([listener]))
    yield request
    server.should_exit = True
    await serving
