"""Help for the tests of programs that use Yatta.

`_threads` is a launcher that runs the ordinary workers on threads. So this may import `_launch`,
`_wire` and `_worker`, besides `runtime` (the public names and `_control`).
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from yatta._checks import MAX_MS
from yatta.runtime import Runtime
from yatta.runtime._control import control_of
from yatta.testing._threads import Threads

__all__ = ["inline"]


@contextmanager
def inline(runtime: Runtime) -> Iterator[Runtime]:
    """Run handlers in this process, on one thread for each pool, and with no deadlines.

    A runtime that starts inside the block starts no process. One that is already running keeps its
    workers, which take calls again after the block.
    """
    control, threads = control_of(runtime), Threads()
    settings = replace(
        control.settings,
        # Threads share one copy of each module's globals, so a second worker would repeat `setup`.
        cpu_workers=min(control.settings.cpu_workers, 1),
        io_workers=min(control.settings.io_workers, 1),
        mount_timeout_ms=MAX_MS,
        max_tasks_per_worker=None,
        max_worker_memory_mb=None,
        launcher=threads,
        inline=True,
    )
    with control.substitute(settings, threads.poll):
        yield runtime
