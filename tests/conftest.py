"""Every test ends by showing that it left no process and no descriptor behind."""

import ctypes
import gc
import os
import sys
from contextlib import AsyncExitStack

import psutil
import pytest
import uvloop
from hypothesis import settings

import yatta
from support.door import Door

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # a subreaper, so that orphans cannot hide
    uvloop.new_event_loop().close()  # libuv keeps a pipe from its first loop for ever


def descriptors():
    gc.collect()
    return set(os.listdir("/dev/fd"))


@pytest.fixture
def leak_check():
    elders, before = set(psutil.Process().children(recursive=True)), descriptors()
    yield
    strays = set(psutil.Process().children(recursive=True)) - elders
    _, alive = psutil.wait_procs(strays, timeout=5)  # those that were killed need a moment
    for stray in alive:
        stray.kill()
    assert not alive
    assert len(descriptors()) <= len(before)


@pytest.fixture(autouse=True)
def _checked_for_leaks(leak_check):
    """First to be set up, so that it is the last to be torn down."""


@pytest.fixture
def anyio_backend():
    return "asyncio", {"use_uvloop": False}


@pytest.fixture
def launch_options():
    return {}


@pytest.fixture
async def start(launch_options):
    """Starts runtimes, with one cpu worker unless told otherwise, and shuts them down."""
    async with AsyncExitStack() as stack:

        async def start(*subsystems, **options):
            defaults = {"cpu_workers": 1, "io_workers": 0} | launch_options
            runtime = yatta.create_runtime(subsystems=subsystems, **defaults | options)
            stack.push_async_callback(runtime.shutdown)
            await runtime.start()
            return runtime

        yield start


@pytest.fixture(params=["cpu", "io", "dedicated"])
async def each_role(request, start):
    """A runtime that has `support.jobs` mounted as "jobs", on one worker."""
    subsystem = yatta.define_subsystem("jobs", "support.jobs", workload=request.param)
    counts = {f"{kind}_workers": int(kind == request.param) for kind in ("cpu", "io")}
    return await start(subsystem, **counts)


@pytest.fixture
async def door():
    async with Door() as door:
        yield door
