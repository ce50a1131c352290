"""Every test ends by showing that it left no process and no descriptor behind."""

import ctypes
import gc
import os
import signal
import sys
from contextlib import AsyncExitStack

import psutil
import pytest
import uvloop
from hypothesis import settings

import yatta
from support.door import Door
from yatta._wire import spare_files

ON_RAY = "YATTA_RAY_ISOLATED" in os.environ  # then the same tests run on the other launcher
collect_ignore = [] if ON_RAY else ["cluster"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    # Hypothesis looks for what refers to its generator, and cannot see frozen objects.
    config.addinivalue_line("filterwarnings", "ignore:It looks like `register_random`")
    if ON_RAY:  # Ray's own, which say nothing about Yatta
        for kind in ("ResourceWarning", "FutureWarning", "DeprecationWarning"):
            config.addinivalue_line("filterwarnings", f"ignore::{kind}")
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # a subreaper, so that orphans cannot hide
    # A shell's background job ignores SIGINT, and the programs under test would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    uvloop.new_event_loop().close()  # libuv keeps a pipe from its first loop for ever


def pytest_collection_finish():
    """Otherwise the leak check walks every imported module, which takes longer than most tests."""
    gc.collect()
    gc.freeze()


def descriptors():
    spare_files.close_all()  # they would go by themselves within seconds
    gc.collect()
    return set(os.listdir("/dev/fd"))


@pytest.fixture(autouse=True)
def leak_check(request):
    """First to be set up, so that it is the last to be torn down."""
    if ON_RAY:
        cluster = request.getfixturevalue("cluster")
        yield
        cluster.check_nothing_is_left()
        return
    elders, before = set(psutil.Process().children(recursive=True)), descriptors()
    yield
    strays = set(psutil.Process().children(recursive=True)) - elders
    _, alive = psutil.wait_procs(strays, timeout=5)  # those that were killed need a moment
    for stray in alive:
        stray.kill()
    assert not alive
    assert len(descriptors()) <= len(before)


@pytest.fixture(scope="session")
def cluster():
    from cluster.nodes import Nodes

    with Nodes() as nodes:
        yield nodes


@pytest.fixture
def anyio_backend():
    return "asyncio", {"use_uvloop": False}


@pytest.fixture
def launch_options():
    # Two cores that also run a whole cluster can keep a healthy node silent for seconds.
    return {"launcher": yatta.ray.Launcher(node_timeout_ms=30_000)} if ON_RAY else {}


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
