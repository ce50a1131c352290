"""A service with jobs, for `yatta serve` and `yatta work`."""

import asyncio
import json
from urllib.request import ProxyHandler, build_opener

from support.server import launched

MAIN = """
import asyncio, os
from contextlib import asynccontextmanager
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route
import yatta

options, workers = {{}}, 1
{release}
work = yatta.define_subsystem("work", "jobs.handlers", **options)
runtime = yatta.create_runtime(subsystems=[work], cpu_workers=workers, io_workers=0)
jobs = yatta.jobs.JobQueue(os.environ["DATABASE"], runtime=runtime)

async def slow(request):
    print("a request has begun", flush=True)
    while not os.path.exists("answer"):
        await asyncio.sleep(0.01)
    return JSONResponse(None)

@asynccontextmanager
async def lifespan(app):
    yield
    if os.path.exists("hang"):
        await asyncio.Event().wait()

app = Starlette(routes=[Route("/slow", slow)], lifespan=lifespan)
app.add_middleware(yatta.asgi.RuntimeMiddleware, runtime=runtime, jobs=jobs)
"""
STARTED = r"(?:Serving|Running the jobs of) main"


def write_main(folder, release="", ending=""):
    (folder / "main.py").write_text(MAIN.format(release=release) + ending)


async def admin_page(server, path):
    def get():
        with build_opener(ProxyHandler({})).open(url + path) as response:
            return response.read().decode()

    url = await server.logged(r"is at (http://[\d.:]+)/")
    return await asyncio.to_thread(get)


async def status_of(server):
    return json.loads(await admin_page(server, "/status"))


def launch(command, folder, database, *arguments):
    env = {"DATABASE": database, "PYTHONDONTWRITEBYTECODE": "1"}  # main.py is edited quickly
    return launched(folder, *arguments, command=("yatta", command), **env)
