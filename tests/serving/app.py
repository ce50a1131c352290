"""The app that the tests of `yatta serve` run."""

import asyncio
import os
import time
from contextlib import asynccontextmanager, suppress

import release
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route, WebSocketRoute
from starlette.websockets import WebSocketDisconnect

import yatta
from serving import work
from support import jobs
from yatta._server.http import IDLE_WINDOW_S
from yatta.asgi._service import STATE_KEY

workers = os.environ.get("WORKERS", "1")
runtime = yatta.create_runtime(
    subsystems=[yatta.define_subsystem("work", work, setup="setup", teardown="teardown")],
    cpu_workers=int(workers) if workers else None,
    io_workers=0,
    task_timeout_ms=0,
    drain_timeout_ms=600_000,  # the server's own limit must win
)


async def identify(request):
    host = {
        "member": os.getpid(),
        "release": release.NAME,
        "cpu_workers": runtime.get_topology().cpu_workers,
        "loop": type(asyncio.get_running_loop()).__module__,
    }
    return JSONResponse(host | await runtime.run(work.identify))


async def describe(request):
    seen = {name: request.scope[name] for name in ("scheme", "root_path")}
    return JSONResponse(seen | {"client": request.client.host, "size": len(await request.body())})


async def hold(request):
    return JSONResponse(await runtime.run(jobs.hold, request.query_params["door"]))


async def hold_later(request):
    call = runtime.submit(jobs.hold, request.query_params["door"])
    call.add_done_callback(lambda _: os.write(2, b"Task ended: %r\n" % call.exception()))
    return JSONResponse(None, 202)


async def block(request):
    jobs.hold(request.query_params["door"])


async def drain_begins(request):
    while request.scope["state"][STATE_KEY].drain_until is None:
        await asyncio.sleep(0)


async def answer_then_block(request):
    """Blocks the loop twice: now, and just after answering in the turn that begins the drain."""
    await block(request)
    await drain_begins(request)
    return JSONResponse(None, background=BackgroundTask(block, request))


async def stall(request):
    """Blocks the loop now, and again in the turn in which the drain looks for idle connections."""
    await block(request)
    await drain_begins(request)
    await asyncio.sleep(0.05)  # the drain's first look opens the window
    time.sleep(IDLE_WINDOW_S)  # the window passes, and the drain's timer falls due
    await asyncio.sleep(0)
    await block(request)
    return JSONResponse(None)


async def write(request):
    key = request.path_params["key"]
    with open("begun.txt", "a") as begun:
        begun.write(f"{key}\n")
    await runtime.run(work.write, key)
    return JSONResponse(os.getpid(), 201)


async def endless(request):
    async def chunks():
        while True:
            yield bytes(65536)
            await asyncio.sleep(0)

    return StreamingResponse(chunks())


async def large(request):
    return Response(bytes(int(request.query_params["size"])))


async def events(request):
    async def chunks():
        yield b"first"
        await jobs.hold_async(request.query_params["door"])
        yield b"last"

    return StreamingResponse(chunks())


async def poll(request):
    """Waits for the body only in short spells."""
    while True:
        with suppress(TimeoutError):
            if (await asyncio.wait_for(request.receive(), 0.03))["type"] == "http.disconnect":
                return Response()
        await asyncio.sleep(0.03)


async def read_later(request):
    await jobs.hold_async(request.query_params["door"])
    return await describe(request)


async def mirror(request):
    return JSONResponse([request.headers.get("upgrade"), (await request.body()).decode()])


async def flood(socket):
    await socket.accept()
    with suppress(WebSocketDisconnect):
        await socket.send_bytes(bytes(8_000_000))
        await socket.receive_text()


async def echo(socket):
    await socket.accept()
    async for text in socket.iter_text():
        await socket.send_text(text)


@asynccontextmanager
async def lifespan(app):
    if door := os.environ.get("HOLD_STARTUP"):
        await jobs.hold_async(door)
    yield
    if door := os.environ.get("HOLD_SHUTDOWN"):
        await jobs.hold_async(door)
    os.write(2, b"App shut down.\n")


if door := os.environ.get("HOLD_IMPORT"):
    jobs.hold(door)

plain = (hold, hold_later, block, answer_then_block, stall, endless, large, events)
routes = [Route(f"/{each.__name__}", each) for each in plain]
routes += [
    Route("/", identify),
    Route("/request", describe, methods=["GET", "POST"]),
    Route("/write/{key}", write, methods=["POST"]),
    Route("/read_later", read_later, methods=["GET", "POST"]),
    Route("/poll", poll, methods=["POST"]),
    Route("/mirror", mirror, methods=["GET", "POST"]),
    WebSocketRoute("/echo", echo),
    WebSocketRoute("/flood", flood),
]
app = yatta.asgi.RuntimeMiddleware(Starlette(routes=routes, lifespan=lifespan), runtime=runtime)
