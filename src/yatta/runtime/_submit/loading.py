"""Unpickles on the loop, without stalling it to import a module: that is done on a thread."""

from __future__ import annotations

import asyncio
import importlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from yatta._threads import start_thread
from yatta._wire.pickling import ImportNeeded, Loader, loads_without_importing

T = TypeVar("T")

_Key = tuple[asyncio.AbstractEventLoop, str]
_imports: dict[_Key, asyncio.Future[bool]] = {}  # those in progress, so that each takes one thread


async def load(unpack: Callable[[Loader], T]) -> T:
    """It suspends only if a module must be imported.

    A module may refuse to be imported on a thread, as one that sets a signal handler does. The
    pickle is then loaded on the loop, which also reports a module that is missing or broken.
    """
    tried: tuple[str, ...] = ()
    while True:
        try:
            return unpack(loads_without_importing)
        except ImportNeeded as needed:
            (name,) = needed.args
        if name in tried or not await asyncio.shield(_import_on_thread(name)):
            return unpack(pickle.loads)
        tried += (name,)


def load_then(
    unpack: Callable[[Loader], T], on_loaded: Callable[[T | None, BaseException | None], None]
) -> asyncio.Task[None] | None:
    """Pass on the value, or else the failure. If that has to wait, returns the task that will."""
    try:
        value = unpack(loads_without_importing)
    except ImportNeeded:
        return asyncio.create_task(_load_later(unpack, on_loaded))
    except BaseException as failure:
        on_loaded(None, failure)
        if isinstance(failure, KeyboardInterrupt):
            raise
    else:
        on_loaded(value, None)
    return None


async def _load_later(
    unpack: Callable[[Loader], T], on_loaded: Callable[[T | None, BaseException | None], None]
) -> None:
    try:
        value = await load(unpack)
    except (asyncio.CancelledError, GeneratorExit, KeyboardInterrupt):
        raise
    except BaseException as failure:
        on_loaded(None, failure)
    else:
        on_loaded(value, None)


def _import_on_thread(name: str) -> asyncio.Future[bool]:
    loop = asyncio.get_running_loop()

    def run() -> None:
        succeeded = False
        with suppress(BaseException):
            importlib.import_module(name)
            succeeded = True
        del _imports[loop, name]
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(done.set_result, succeeded)

    if (in_progress := _imports.get((loop, name))) is not None:
        return in_progress
    done = _imports[loop, name] = loop.create_future()
    # A daemon, and not the loop's executor, so that an endless import cannot hold up exit.
    try:
        start_thread("yatta-import", run)
    except RuntimeError:  # no thread is left, or Python 3.12 is exiting
        run()
    return done
