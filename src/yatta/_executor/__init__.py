"""`yatta.Executor`: the standard library's interface, for programs that have no event loop.

`thread` runs the runtime behind it, `errors` has its errors, and `initializer` packs
what its workers start with. It may import `runtime` (the public names and `_control`), `_wire`, and
the code that it has `_worker` run.
"""

from __future__ import annotations

import concurrent.futures
import signal
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from math import inf
from typing import Any, ParamSpec, TypeVar

from yatta import _checks as check
from yatta._executor.initializer import Initializer
from yatta._executor.thread import RuntimeThread
from yatta._threads import RLock
from yatta._worker.calls import invoke_each
from yatta.runtime import create_runtime
from yatta.runtime._control import LocalWorkers, Settings, adopt_profiled_script, lifecycle_of

P = ParamSpec("P")
T = TypeVar("T")


class Executor(concurrent.futures.Executor):
    """Takes the place of `ProcessPoolExecutor`. A crash fails only the task that was running.

    `mp_context` is ignored: workers always fork from a clean fork server. `task_timeout_ms` runs
    from when a task goes to a worker. Past `max_queue` pending tasks, `submit` raises.
    The modules in `preload` are imported once, by the fork server, and shared by the workers.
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
        preload: Iterable[str] = (),
    ) -> None:
        if isinstance(max_workers, int) and max_workers <= 0:
            raise ValueError("max_workers must be greater than 0")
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
            preload=preload,
        )
        adopt_profiled_script()
        packed = Initializer(initializer, initargs)
        self._initializer: Initializer | None = packed  # until shutdown
        settings = lifecycle_of(runtime).settings
        self._settings = replace(
            settings,
            initializer=packed.hook,
            launcher=LocalWorkers(packed.inheritance),
            max_queue_mb=inf,  # only the few calls that are next are pickled
        )
        self._max_workers = settings.cpu_workers  # Dask and others look for this name
        # A finalizer or a signal handler may call `shutdown`, and under gevent, on a real thread.
        self._lock = RLock()
        self._thread: RuntimeThread | None = None
        self._set_aside: list[RuntimeThread | None] = []  # by `_substitute`
        self._shut_down = False

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        with self._lock:
            if self._shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            thread = self._thread
            # It starts on first use, so that an executor can be made before a server forks.
            if thread is None or not thread.is_ours:
                thread = self._thread = RuntimeThread(self._settings, self._initializer)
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
            self._shut_down, self._initializer = True, None
        threads = self._own_threads()
        for thread in threads:
            if cancel_futures:
                thread.cancel_pending()
            thread.stop()
        for thread in threads if wait else ():
            thread.join()

    def terminate_workers(self) -> None:
        """Shut down without waiting, and send each worker SIGTERM, and SIGKILL a second later.

        Pending futures are cancelled, and running ones fail with `BrokenProcessPool`.
        """
        self._end_workers(signal.SIGTERM, "terminate_workers() was called")

    def kill_workers(self) -> None:
        """Like `terminate_workers`, with SIGKILL at once."""
        self._end_workers(signal.SIGKILL, "kill_workers() was called")

    def _end_workers(self, number: signal.Signals, reason: str) -> None:
        self.shutdown(wait=False, cancel_futures=True)
        for thread in self._own_threads():
            thread.end_workers(number, reason)

    def _own_threads(self) -> list[RuntimeThread]:
        return [each for each in (self._thread, *self._set_aside) if each and each.is_ours]

    @contextmanager
    def _substitute(self, change: Callable[[Settings], Settings]) -> Iterator[None]:
        """Give the calls that are made in this block to other workers, which end with it."""
        with self._lock:
            own_settings, self._settings = self._settings, change(self._settings)
            self._set_aside.append(self._thread)
            self._thread = None
        has_failed = True
        try:
            yield
            has_failed = False
        finally:
            with self._lock:
                substitute, self._thread = self._thread, self._set_aside.pop()
                self._settings = own_settings
            if substitute is not None:
                if has_failed:
                    substitute.cancel_pending()
                    substitute.end_workers(signal.SIGKILL, "its block has ended")
                substitute.stop()
                substitute.join()


def _flatten(chunks: Iterator[list[T]]) -> Iterator[T]:
    """A generator, as the standard `map` returns, so that closing it cancels the rest."""
    for chunk in chunks:
        yield from chunk
