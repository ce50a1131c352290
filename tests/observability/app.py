"""The app that the tests of the admin port run."""

import os

from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

import yatta
from observability.watched import HOSTILE, PAYLOAD, Named
from support import jobs

runtime = yatta.create_runtime(
    subsystems=[yatta.define_subsystem("jobs", jobs)],
    cpu_workers=1,
    io_workers=0,
    task_timeout_ms=0,
)


async def echo(request):
    await runtime.run(jobs.echo, PAYLOAD)
    return JSONResponse(os.getpid())


async def fail(request):
    try:
        await runtime.run(jobs.throw, ValueError, PAYLOAD)
    except ValueError:
        return JSONResponse(None, 422)


async def hold(request):
    return JSONResponse(await runtime.run(jobs.hold, request.query_params["door"]))


async def block(request):
    return JSONResponse(jobs.hold(request.query_params["door"]))


async def crash(request):
    await runtime.run(Named(HOSTILE), PAYLOAD)


routes = [Route(f"/{each.__name__}", each) for each in (echo, fail, hold, block, crash)]
app = yatta.asgi.RuntimeMiddleware(Starlette(routes=routes), runtime=runtime)
