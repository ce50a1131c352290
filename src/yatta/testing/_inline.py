"""`testing.inline`: handlers on threads of the test's own process."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from yatta._checks import MAX_MS
from yatta._executor import Executor
from yatta.runtime import Runtime
from yatta.runtime._control import Settings, lifecycle_of
from yatta.testing._threads import Threads

R = TypeVar("R", bound=Runtime | Executor)


@contextmanager
def inline(runtime: R) -> Iterator[R]:
    """Run handlers in this process, on one thread for each pool, and with no deadlines.

    A runtime or an `Executor` that starts inside the block starts no process. One that is already
    running keeps its workers, which take calls again after the block.
    """
    threads = Threads()
    if isinstance(runtime, Executor):
        block = runtime._substitute(lambda own: _inline(own, threads))
    elif isinstance(runtime, Runtime):
        lifecycle = lifecycle_of(runtime)
        block = lifecycle.substitute(_inline(lifecycle.settings, threads), threads.poll)
    else:
        raise TypeError(f"inline() takes a runtime or a yatta.Executor, not {runtime!r}")
    with block:
        yield runtime


def _inline(settings: Settings, threads: Threads) -> Settings:
    return replace(
        settings,
        # Threads share one copy of each module's globals, so a second worker would repeat `setup`.
        cpu_workers=min(settings.cpu_workers, 1),
        io_workers=min(settings.io_workers, 1),
        mount_timeout_ms=MAX_MS,
        max_tasks_per_worker=None,
        max_worker_memory_mb=None,
        launcher=threads,
        inline=True,
    )
