"""An app with every kind of pool, and jobs. It fails to import while a file `broken` exists."""

import asyncio
from pathlib import Path

from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

import yatta
from observability.watched import PAYLOAD

if Path("broken").exists():
    raise ImportError("a bad release")

runtime = yatta.create_runtime(
    subsystems=[
        yatta.define_subsystem("payments", "observability.payments", max_queue=100),
        yatta.define_subsystem("mail", "observability.payments", workload="io"),
        yatta.define_subsystem("fax", "observability.payments", workload="io", max_concurrency=1),
    ],
    cpu_workers=2,
    io_workers=1,
    task_timeout_ms=90_000,
    hard_memory_limit_mb=150,
)
jobs = yatta.jobs.JobQueue("jobs.db", runtime=runtime)
jobs.schedule("leap-day", yatta.ref("payments", "score"), cron="0 3 29 2 *", args=[PAYLOAD])
unawaited = set()


async def call(request):
    """Makes `times` calls at once. It answers with how each ended, or at once with `wait=no`."""
    query = request.query_params
    caller = runtime.options(timeout_ms=int(query.get("timeout_ms", 90_000)))
    arguments = *request.path_params["name"].split("."), query.get("door", PAYLOAD)
    calls = (caller.execute(*arguments) for _ in range(int(query.get("times", 1))))
    outcomes = asyncio.gather(*calls, return_exceptions=True)
    if query.get("wait") == "no":
        unawaited.add(outcomes)
        return JSONResponse(None)
    return JSONResponse([type(each).__name__ for each in await outcomes])


async def enqueue(request):
    handler = yatta.ref(*request.path_params["name"].split("."))
    return JSONResponse((await jobs.options(max_attempts=1).enqueue(handler, PAYLOAD)).id)


routes = [Route(f"/{each.__name__}/{{name}}", each) for each in (call, enqueue)]
app = yatta.asgi.RuntimeMiddleware(Starlette(routes=routes), runtime=runtime, jobs=jobs)
