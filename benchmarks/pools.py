"""One adapter for each pool: it opens the pool, and yields a way to get an awaitable for a call.

Yatta runs with its defaults, deadlines included. The peers run with no deadline. Each library is
imported inside its adapter, so that a host loads only the one that it measures.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any

from benchmarks import tasks

Submit = Callable[..., Awaitable[Any]]  # (function, *args)
OpenPool = Callable[[int], AbstractAsyncContextManager[Submit]]  # (workers)


@asynccontextmanager
async def open_yatta(workers: int, **options: Any) -> AsyncIterator[Submit]:
    import yatta

    async with yatta.create_runtime(cpu_workers=workers, io_workers=0, **options) as runtime:
        yield runtime.submit


@asynccontextmanager
async def open_io_pool(workers: int) -> AsyncIterator[Submit]:
    import yatta

    async with yatta.create_runtime(cpu_workers=0, io_workers=workers) as runtime:
        yield runtime.submit


@asynccontextmanager
async def open_by_name(workers: int) -> AsyncIterator[Submit]:
    import yatta

    mounted = [yatta.define_subsystem("tasks", tasks)]
    async with yatta.create_runtime(
        cpu_workers=workers, io_workers=0, subsystems=mounted
    ) as runtime:
        yield lambda function, value: runtime.execute("tasks", function.__name__, value)


@asynccontextmanager
async def open_for_run(workers: int) -> AsyncIterator[Submit]:
    import yatta

    async with yatta.create_runtime(cpu_workers=workers, io_workers=0) as runtime:
        yield runtime.run


@asynccontextmanager
async def open_no_workers(workers: int) -> AsyncIterator[Submit]:
    """The limit for any pool: a future for each call, all resolved in the loop's next turn."""
    loop = asyncio.get_running_loop()
    pending: list[tuple[asyncio.Future[Any], object]] = []

    def submit(function: Callable[[object], object], value: object) -> Awaitable[Any]:
        if not pending:
            loop.call_soon(resolve)
        pending.append((future := loop.create_future(), function(value)))
        return future

    def resolve() -> None:
        for future, result in pending:
            future.set_result(result)
        pending.clear()

    yield submit


@asynccontextmanager
async def open_executor(workers: int, **options: Any) -> AsyncIterator[Submit]:
    from concurrent.futures import ProcessPoolExecutor

    with ProcessPoolExecutor(workers, **options) as executor:
        yield partial(asyncio.get_running_loop().run_in_executor, executor)


@asynccontextmanager
async def open_multiprocessing(
    workers: int, method: str | None = None, **options: Any
) -> AsyncIterator[Submit]:
    from multiprocessing import get_context

    loop = asyncio.get_running_loop()

    def submit(function: Callable[..., Any], *args: object) -> Awaitable[Any]:
        future = loop.create_future()
        pool.apply_async(
            function,
            args,
            callback=lambda value: loop.call_soon_threadsafe(future.set_result, value),
            error_callback=lambda error: loop.call_soon_threadsafe(future.set_exception, error),
        )
        return future

    with get_context(method).Pool(workers, **options) as pool:
        yield submit


@asynccontextmanager
async def open_pebble(
    workers: int, method: str | None = None, **options: Any
) -> AsyncIterator[Submit]:
    from multiprocessing import get_context

    from pebble import ProcessPool

    context: Any = get_context(method)
    with ProcessPool(workers, context=context, **options) as pool:
        yield lambda function, *args: asyncio.wrap_future(pool.schedule(function, args))


@asynccontextmanager
async def open_loky(workers: int) -> AsyncIterator[Submit]:
    import loky

    # Its documented choice for speed, when no task needs cloudpickle.
    loky.set_loky_pickler("pickle")
    with loky.ProcessPoolExecutor(workers) as executor:
        yield partial(asyncio.get_running_loop().run_in_executor, executor)


@asynccontextmanager
async def open_reusable_loky(workers: int) -> AsyncIterator[Submit]:
    """Its documented way to outlive a crash."""
    from loky import get_reusable_executor

    yield lambda *call: asyncio.wrap_future(get_reusable_executor(workers).submit(*call))


@asynccontextmanager
async def open_anyio(workers: int) -> AsyncIterator[Submit]:
    from anyio import CapacityLimiter, to_process

    # There is nothing to close: its workers end with the loop.
    yield partial(to_process.run_sync, limiter=CapacityLimiter(workers))


@asynccontextmanager
async def open_aiomultiprocess(workers: int) -> AsyncIterator[Submit]:
    import uvloop
    from aiomultiprocess import Pool

    # Its documented tuning: a queue for each worker, and uvloop inside them.
    async with Pool(workers, queuecount=workers, loop_initializer=uvloop.new_event_loop) as pool:
        yield lambda *call: pool.apply(tasks.as_coroutine, call)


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
