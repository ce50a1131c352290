"""A route that hands off a trivial task: Starlette on uvicorn, and wrk on loopback."""

import asyncio
import re
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from benchmarks import tasks
from benchmarks.pools import POOLS, OpenPool, Submit
from benchmarks.row import WORKERS, Row, Sample, meet_every_worker, on_pools, verify


@asynccontextmanager
async def open_nothing(workers: int) -> AsyncIterator[Submit]:
    async def call(function: Callable[..., Any], *args: object) -> Any:
        return function(*args)

    yield call


async def requests(open_pool: OpenPool, seconds: int) -> Sample:
    import uvicorn
    from starlette.applications import Starlette
    from starlette.responses import JSONResponse
    from starlette.routing import Route

    async def route(request: object) -> JSONResponse:
        return JSONResponse({"result": await submit(tasks.increment, 1)})

    server = uvicorn.Server(
        uvicorn.Config(Starlette(routes=[Route("/", route)]), log_level="error")
    )
    async with open_pool(WORKERS) as submit:
        await meet_every_worker(submit, 1 if open_pool is open_nothing else WORKERS)
        listener = socket.create_server(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        serving = asyncio.create_task(server.serve([listener]))
        wrk = await asyncio.create_subprocess_exec(
            "wrk", "-t1", "-c64", f"-d{seconds}s", url, stdout=asyncio.subprocess.PIPE
        )
        report = (await wrk.communicate())[0].decode()
        server.should_exit = True
        await serving
    verify("Non-2xx" not in report)
    return {"requests/s": float(re.findall(r"Requests/sec:\s+(\S+)", report)[0])}


ROWS = {
    "http": Row(
        "an HTTP route that hands off a trivial task, 64 connections",
        2,
        on_pools(requests, {**POOLS, "(no hand-off)": open_nothing}),
        needs="wrk",
    )
}
