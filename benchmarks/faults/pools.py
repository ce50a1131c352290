"""One adapter for each pool, using the best that the pool offers against each fault.

Each library is imported inside its adapter, so that a host loads only the one under test. No pool
is ever closed: a broken one may hang in closing, and the watchdog ends its processes anyway.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from benchmarks.faults import tasks

Function = Callable[..., Any]
Setup = Callable[[], None] | None
Call = Callable[[Function, tuple[object, ...], float | None], Awaitable[Any]]  # deadline in seconds
OpenPool = Callable[[int, Setup], Awaitable[Call]]


def _with_timeout(submit: Callable[[Function, tuple[object, ...]], Awaitable[Any]]) -> Call:
    """For a pool with no deadline of its own: asyncio's timeout, which cancels the wait."""
    return lambda function, args, deadline: asyncio.wait_for(submit(function, args), deadline)


async def open_yatta(workers: int, setup: Setup) -> Call:
    import yatta

    subsystems = []
    if setup:
        subsystems.append(
            yatta.define_subsystem(name="tasks", entrypoint=setup.__module__, setup=setup.__name__)
        )
    runtime = yatta.create_runtime(cpu_workers=workers, io_workers=0, subsystems=subsystems)
    await runtime.start()

    def call(function: Function, args: tuple[object, ...], deadline: float | None) -> Any:
        caller = runtime.options(timeout_ms=round(deadline * 1000)) if deadline else runtime
        return caller.run(function, *args)

    return call


async def open_executor(workers: int, setup: Setup) -> Call:
    from concurrent.futures import ProcessPoolExecutor

    pool = ProcessPoolExecutor(workers, initializer=setup)
    return _with_timeout(lambda function, args: asyncio.wrap_future(pool.submit(function, *args)))


async def open_multiprocessing(workers: int, setup: Setup) -> Call:
    from multiprocessing import Pool

    pool = Pool(workers, initializer=setup)
    # Its own timeout, in `get`, also ends only the wait.
    return _with_timeout(lambda function, args: asyncio.to_thread(pool.apply, function, args))


async def open_pebble(workers: int, setup: Setup) -> Call:
    from pebble import ProcessPool

    pool = ProcessPool(workers, initializer=setup)

    def call(function: Function, args: tuple[object, ...], deadline: float | None) -> Any:
        future = asyncio.wrap_future(pool.schedule(function, args, timeout=deadline))
        # Pebble's clock starts with the task, so asyncio's has to cover the queue.
        return asyncio.wait_for(future, deadline)

    return call


async def open_loky(workers: int, setup: Setup) -> Call:
    from loky import get_reusable_executor

    def submit(function: Function, args: tuple[object, ...]) -> Awaitable[Any]:
        # Asking for the executor each time is how loky replaces a broken one.
        pool = get_reusable_executor(workers, initializer=setup)
        return asyncio.wrap_future(pool.submit(function, *args))

    return _with_timeout(submit)


async def open_anyio(workers: int, setup: Setup) -> Call:
    from anyio import CapacityLimiter, fail_after, to_process

    limiter = CapacityLimiter(workers)

    async def call(function: Function, args: tuple[object, ...], deadline: float | None) -> Any:
        if setup:  # it has no initializer
            function, args = tasks.after_setup, (setup, function, *args)
        with fail_after(deadline):
            return await to_process.run_sync(function, *args, cancellable=True, limiter=limiter)

    return call


async def open_aiomultiprocess(workers: int, setup: Setup) -> Call:
    from aiomultiprocess import Pool

    # One task at a time, or a blocked worker would sit on tasks that another could run.
    pool = Pool(workers, initializer=setup, childconcurrency=1)
    return _with_timeout(lambda function, args: pool.apply(tasks.as_coroutine, (function, *args)))


SUBJECT = "yatta"
POOLS: dict[str, OpenPool] = {
    SUBJECT: open_yatta,
    "ProcessPoolExecutor": open_executor,
    "multiprocessing.Pool": open_multiprocessing,
    "pebble": open_pebble,
    "loky": open_loky,
    "anyio": open_anyio,
    "aiomultiprocess": open_aiomultiprocess,
}
