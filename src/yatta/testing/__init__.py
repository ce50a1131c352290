"""Help for the tests of programs that use Yatta."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from yatta._checks import LONGEST_MS
from yatta.runtime import Runtime, Subsystem
from yatta.runtime._config.settings import Settings
from yatta.runtime._run.session import Session
from yatta.testing._threads import ThreadLauncher, Threads

__all__ = ["inline"]


@contextmanager
def inline(runtime: Runtime) -> Iterator[Runtime]:
    """Run handlers in this process, on one thread for each pool, and with no deadlines.

    A runtime that starts inside the block starts no process. One that is already running keeps its
    workers, which take calls again after the block.
    """
    settings, real = runtime._settings, runtime._session if runtime._running else None
    runtime._settings = _inline(settings)
    try:
        if real is not None:
            _on_loop(real.loop, lambda: _stand_in(runtime, real))
        yield runtime
    finally:
        runtime._settings = settings
        if real is not None and not real.loop.is_closed():
            _on_loop(real.loop, lambda: _step_down(runtime, real))


def _inline(settings: Settings) -> Settings:
    # One worker for each pool, because they all share one copy of each module's globals.
    return replace(
        settings,
        cpu_workers=min(settings.cpu_workers, 1),
        io_workers=min(settings.io_workers, 1),
        mount_timeout_ms=LONGEST_MS,
        max_tasks_per_worker=None,
        max_worker_memory_mb=None,
        launcher=Threads(),
        _inline=True,
    )


def _stand_in(runtime: Runtime, real: Session) -> None:
    session = Session(runtime._settings, runtime._history)
    definitions: list[Subsystem] = [real.definitions[name] for name in real.router.subsystems]
    try:
        mounts = session.begin_mounts(definitions)
        _drive(session, lambda: all(each.done() for each in mounts))
        for error in filter(None, [each.exception() for each in mounts]):
            raise error
    except BaseException:
        _close(session)
        raise
    session.admit_calls()
    session.set_aside, runtime._session = real, session
    runtime._set_gate()


def _step_down(runtime: Runtime, real: Session) -> None:
    session = runtime._session
    if session is not None and session.set_aside is real and session.closing is None:
        session.set_aside, runtime._session = None, real
        runtime._set_gate()
        _close(session)


def _close(session: Session) -> None:
    session.close()
    give_up_at = time.monotonic() + 5
    _drive(session, lambda: not session.core.pools or time.monotonic() > give_up_at)


def _drive(session: Session, done: Callable[[], bool]) -> None:
    """A `with` cannot await, so this listens to the workers in the loop's stead."""
    assert isinstance(session.launcher, ThreadLauncher)
    while not done():
        session.launcher.listen()


def _on_loop(loop: asyncio.AbstractEventLoop, action: Callable[[], None]) -> None:
    """The runtime's loop may be this thread's, another's (as a test client's is), or idle."""

    async def act() -> None:
        action()

    if asyncio._get_running_loop() is loop:
        action()
    elif loop.is_running():
        asyncio.run_coroutine_threadsafe(act(), loop).result()
    else:
        loop.run_until_complete(act())
