"""`yatta serve` with an exclusive subsystem."""

import asyncio
import os
import signal

APP = """
import os
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route
import release, yatta

model = yatta.define_subsystem(
    "model", "support.batching", workload="dedicated", setup="take_the_device", exclusive=True,
    env={"DEVICE": "gpu"},
)
runtime = yatta.create_runtime(subsystems=[model], cpu_workers=0, io_workers=0)

async def home(request):
    await runtime.execute("model", "whoami")
    return JSONResponse(os.getpid())

app = yatta.asgi.RuntimeMiddleware(Starlette(routes=[Route("/", home)]), runtime=runtime)
"""


async def test_a_restart_stops_the_old_member_first_and_drops_no_request(serve, launch, tmp_path):
    (tmp_path / "main.py").write_text(APP)
    server = await serve()
    restart = asyncio.create_task(server.restart())
    answers = set()
    while not restart.done():
        answers.add((await server.request("/")).json())
    assert await restart == "complete"
    assert answers <= set(server.members)

    server.signal(signal.SIGHUP)
    await server.logged("is draining", 2)
    assert await server.restart() == "complete"  # it overtakes the one before
    os.kill(server.members[-1], signal.SIGKILL)
    await server.logged("is serving", len(server.members) + 1)
    assert (await server.request("/")).json() == server.members[-1]
    assert "BlockingIOError" not in server.log

    (tmp_path / "release.py").write_text("raise LookupError\n")
    assert await server.restart() == "abandoned"
    (tmp_path / "release.py").write_text("")
    await server.logged("is serving", len(server.members) + 1)


async def test_several_processes_are_refused(launch, tmp_path):
    (tmp_path / "main.py").write_text(APP)
    server = await launch("--processes", 2)
    assert await server.exit_code() == 1
    assert "model is exclusive" in server.log
    assert not (tmp_path / "gpu").exists()


LATE_APP = """
from contextlib import asynccontextmanager
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route
import yatta

model = yatta.define_subsystem(
    "model", "support.batching", workload="dedicated", setup="take_the_device", exclusive=True,
    env={"DEVICE": "gpu"},
)
runtime = yatta.create_runtime(cpu_workers=0, io_workers=0)

@asynccontextmanager
async def lifespan(app):
    async with runtime:
        yield

async def register(request):
    return JSONResponse(await runtime.register_subsystem(model))

app = Starlette(routes=[Route("/", register)], lifespan=lifespan)
"""


async def test_a_restart_heeds_a_subsystem_that_came_late_and_without_the_middleware(
    launch, tmp_path
):
    (tmp_path / "main.py").write_text(LATE_APP)
    server = await (await launch()).ready()
    assert (await server.request("/")).json() == "model"
    assert await server.restart() == "complete"
    old, new = server.members
    assert server.log.index(f"Member {old} exited") < server.log.index(f"Member {new} is serving")
