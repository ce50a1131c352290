"""A service that uses everything at once. Each route answers with the key that it was given."""

from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

import yatta
from chaos import service_work as work

runtime = yatta.create_runtime(
    cpu_workers=2,
    io_workers=0,
    task_timeout_ms=1_000,
    max_queue=100,
    max_tasks_per_worker=20_000,
    subsystems=[
        yatta.define_subsystem("work", work, setup="open_ledger"),
        yatta.define_subsystem(
            "model", work.__name__, workload="dedicated", setup="open_ledger", timeout_ms=1_000
        ),
    ],
)
jobs = yatta.jobs.JobQueue("jobs.db", runtime=runtime)


async def call(request):
    key, seconds = request.path_params["key"], float(request.query_params.get("seconds", 0))
    return JSONResponse(await runtime.execute("work", "call", key, seconds))


def blocking(request):
    return JSONResponse(runtime.blocking.execute("work", "call", request.path_params["key"], 0))


async def batch(request):
    return JSONResponse(await runtime.execute("model", "batch", request.path_params["key"]))


async def job(request):
    return await _enqueue(work.job, request.path_params["key"])


async def limited(request):
    return await _enqueue(work.limited, key := request.path_params["key"], key % work.TENANTS)


async def flow(request):
    return await _enqueue(work.flow, key := request.path_params["key"], key % work.TENANTS)


async def _enqueue(function, key, group=None):
    patient = jobs.options(max_attempts=100, backoff_ms=10, group=group)
    made = await patient.enqueue(yatta.ref("work", function.__name__), key)
    return JSONResponse(made.args[0])


kinds = call, blocking, batch, job, limited, flow
routes = [Route(f"/{each.__name__}/{{key:int}}", each) for each in kinds]
app = yatta.asgi.RuntimeMiddleware(Starlette(routes=routes), runtime=runtime, jobs=jobs)
