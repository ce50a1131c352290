"""`yatta.Executor`: the standard library's interface, for programs that have no event loop.

`thread` runs the runtime behind it, and `future` has its futures and errors. It may import
`runtime` (the public names and `_control`), `_wire`, and the code that it has `_worker` run.
"""

from __future__ import annotations

import concurrent.futures
import os
import pickle
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import islice
from multiprocessing import current_process
from typing import Any, ParamSpec, TypeVar

from yatta import _checks as check
from yatta._executor.thread import RuntimeThread
from yatta._wire import pickling, values
from yatta._worker.calls import invoke_each
from yatta._worker.mounts import initialize
from yatta.runtime import create_runtime
from yatta.runtime._control import control_of

P = ParamSpec("P")
T = TypeVar("T")


class Executor(concurrent.futures.Executor):
    """Takes the place of `ProcessPoolExecutor`. A crash fails only the task that was running.

    `mp_context` is ignored: workers always fork from a clean fork server. `task_timeout_ms` runs
    from when a task goes to a worker. Past `max_queue` pending tasks, `submit` raises.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: object = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_tasks_per_child: int | None = None,
        task_timeout_ms: float = 0,
        max_queue: int | None = None,
        hard_memory_limit_mb: int | None = None,
    ) -> None:
        for name, count in (
            ("max_workers", max_workers),
            ("max_tasks_per_child", max_tasks_per_child),
            ("max_queue", max_queue),
        ):
            if count is not None:
                check.count(name, count, 1)
        runtime = create_runtime(
            cpu_workers=max_workers,
            io_workers=0,
            task_timeout_ms=task_timeout_ms,
            on_crash="requeue",
            mount_timeout_ms=check.MAX_MS,
            max_queue=max_queue or sys.maxsize,
            max_payload_bytes=2**62,
            hard_memory_limit_mb=hard_memory_limit_mb,
            max_tasks_per_worker=max_tasks_per_child,
        )
        settings = control_of(runtime).settings
        self._settings = replace(settings, initializer=_pickled(initializer, initargs))
        self._max_workers = settings.cpu_workers  # Dask and others look for this name
        self._lock = threading.RLock()  # a finalizer or a signal handler may call `shutdown`
        self._thread: RuntimeThread | None = None
        self._shut_down = False

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        with self._lock:
            if self._shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            thread = self._thread
            # It starts on first use, so that an executor can be made before a server forks.
            if thread is None or thread.pid != os.getpid():
                thread = self._thread = RuntimeThread(self._settings)
                weakref.finalize(self, thread.stop)
            return thread.submit(fn, args, kwargs)

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **options: Any,
    ) -> Iterator[T]:
        """A chunk is one task: it has one deadline, and fails as a whole."""
        check.count("chunksize", chunksize, 1)
        if chunksize == 1:
            return super().map(fn, *iterables, timeout=timeout, **options)
        spread = len(iterables) != 1
        items = zip(*iterables, strict=False) if spread else iter(*iterables)
        chunks = iter(lambda: list(islice(items, chunksize)), [])
        run_chunk = partial(invoke_each, fn, spread=spread)
        return _flatten(super().map(run_chunk, chunks, timeout=timeout, **options))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._shut_down = True
        if (thread := self._thread) is not None and thread.pid == os.getpid():
            if cancel_futures:
                thread.cancel_pending()
            thread.stop()
            if wait:
                thread.join()


def _flatten(chunks: Iterator[list[T]]) -> Iterator[T]:
    """A generator, as the standard `map` returns, so that closing it cancels the rest."""
    for chunk in chunks:
        yield from chunk


def _pickled(initializer: Callable[..., object] | None, args: Iterable[Any]) -> bytes:
    if not (initializer is None or callable(initializer)):
        raise TypeError("initializer must be a callable")
    try:
        pickled = initializer and pickling.dumps(partial(initializer, *args))
    except Exception as error:
        failure = values.cannot_cross("The initializer or initargs", "pickled", error)
        failure.add_note("To share a queue, lock or value, make it with multiprocessing.Manager().")
        raise failure from error
    return pickle.dumps(partial(initialize, bytes(current_process().authkey), pickled))
