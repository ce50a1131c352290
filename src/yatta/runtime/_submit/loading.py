"""Unpickles what would stall the loop, because it has to import a module first."""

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


async def load_after_importing(name: str, unpack: Callable[[Loader], T]) -> T:
    """Import the module `name` on a thread, and any other that `unpack` turns out to need.

    A module may refuse to be imported there, as one that sets a signal handler does. The pickle is
    then loaded on the loop, which also reports a module that is missing or broken.
    """
    tried = set()
    while name not in tried and await asyncio.shield(_import_on_thread(name)):
        tried.add(name)
        try:
            return unpack(loads_without_importing)
        except ImportNeeded as needed:
            (name,) = needed.args
    return unpack(pickle.loads)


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
