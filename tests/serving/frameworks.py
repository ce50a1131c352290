"""One set of routes in each framework, with debug pages on, so that a leak would show."""

import asyncio
import os

import yatta
from support import jobs

runtime = yatta.create_runtime(cpu_workers=1, io_workers=0, max_queue=1, task_timeout_ms=0)
options = {"runtime": runtime, "cancel_on_disconnect": "CANCEL" in os.environ}


async def act(name, door):
    match name:
        case "echo":
            return await runtime.run(jobs.echo, "hello")
        case "spin":
            await runtime.run(jobs.spin, door)
        case "timeout":
            await runtime.options(timeout_ms=1).run(jobs.hold, door)
        case "crash":
            await runtime.run(jobs.leave, 1)
        case "grouped":
            async with asyncio.TaskGroup() as group:
                group.create_task(runtime.run(jobs.leave, 1))
        case "flood":
            calls = []
            try:
                calls.extend(runtime.submit(jobs.hold, door) for _ in range(100))
            finally:
                for call in reversed(calls):
                    call.cancel()
        case "bug":
            await runtime.run(jobs.throw, ValueError, "a bug")
        case "closed":
            await runtime.shutdown()
            await runtime.run(jobs.pid)
    return name


def fastapi():
    from fastapi import FastAPI

    app = FastAPI(debug=True)
    app.get("/{name}")(act)

    @app.middleware("http")
    async def passes_through(request, call_next):
        return await call_next(request)

    app.add_middleware(yatta.asgi.RuntimeMiddleware, **options)
    return app


def starlette():
    from starlette.applications import Starlette
    from starlette.responses import JSONResponse
    from starlette.routing import Route

    async def view(request):
        return JSONResponse(await act(request.path_params["name"], request.query_params["door"]))

    app = Starlette(debug=True, routes=[Route("/{name}", view)])
    return yatta.asgi.RuntimeMiddleware(app, **options)


def django():
    from django.conf import settings
    from django.core.asgi import get_asgi_application
    from django.http import JsonResponse
    from django.urls import path

    async def view(request, name):
        return JsonResponse(await act(name, request.GET["door"]), safe=False)

    global urlpatterns
    urlpatterns = [path("<name>", view)]
    settings.configure(DEBUG=True, ROOT_URLCONF=__name__, SECRET_KEY="for tests")
    return yatta.asgi.RuntimeMiddleware(get_asgi_application(), **options)
