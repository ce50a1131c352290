"""A joblib backend: `yatta.joblib.register()`, then `joblib.parallel_config(backend="yatta")`.

It is a thin adapter over `Executor`. Each `Parallel` has one to itself while it runs, so that
aborting it harms no other, and then leaves it for the next.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

import joblib
from joblib._memmapping_reducer import _get_backing_memmap, _reduce_memmap_backed
from joblib.parallel import (
    AutoBatchingMixin,
    FallbackToBackend,
    ParallelBackendBase,
    SequentialBackend,
)

from yatta._executor import Executor
from yatta._executor.errors import BrokenStartError
from yatta._wire.by_value import Standalone
from yatta.runtime import Shared, share

__all__ = ["register"]

_MAX_SHARED_ARRAYS = 64  # at a time, since each takes a descriptor. Any others are copied


def register() -> None:
    """Make "yatta" the name of a joblib backend. It does not become the default."""
    joblib.register_parallel_backend("yatta", YattaBackend)


@dataclass(frozen=True)
class _Environment:
    """Sets variables as it is unpickled, and so before NumPy, which reads them once, is imported.

    It and the initializer use lambdas because to import this module is to import NumPy.
    """

    variables: dict[str, str]

    def __reduce__(self) -> tuple[Any, ...]:
        variables = self.variables
        return lambda: os.environ.update(variables), ()


@dataclass(frozen=True, eq=False)
class _PoolOptions:
    n_jobs: int
    env: dict[str, str]
    initializer: Callable[..., object] | None
    initargs: tuple[object, ...]

    def matches(self, other: _PoolOptions) -> bool:
        return self._key() == other._key()

    def make_executor(self) -> Executor:
        own = Standalone(partial(self.initializer or (lambda *_: None), *self.initargs))
        initargs = _Environment(self.env), own
        return Executor(self.n_jobs, initializer=lambda _, call: call(), initargs=initargs)

    def _key(self) -> object:
        return self.n_jobs, self.env, self.initializer, [id(each) for each in self.initargs]


_idle: list[tuple[_PoolOptions, Executor]] = []  # the one that was used last, if it is free


def _take_executor(options: _PoolOptions) -> Executor:
    try:
        earlier, executor = _idle.pop()
    except IndexError:
        return options.make_executor()
    if earlier.matches(options):
        return executor
    executor.shutdown(wait=False)
    return options.make_executor()


class _ArraySharer:
    """Passes arrays as loky does: a memmap as its file, and a large one once, read-only."""

    def __init__(self, min_bytes: int | None) -> None:
        self._min_bytes = min_bytes
        self._shared: dict[int, tuple[object, Shared[Any]]] = {}

    def reduce(self, value: Any) -> Any:
        numpy = sys.modules.get("numpy")
        if numpy is None or type(value) not in (numpy.ndarray, numpy.memmap):
            return NotImplemented
        if isinstance(memmap := _get_backing_memmap(value), numpy.memmap) and memmap.filename:
            return _reduce_memmap_backed(value, memmap)
        if self._min_bytes is None or value.nbytes <= self._min_bytes or value.dtype.hasobject:
            return NotImplemented
        table, key = self._shared, id(value)
        if (entry := table.get(key)) is None:
            if len(table) >= _MAX_SHARED_ARRAYS:
                return NotImplemented
            entry = table[key] = weakref.ref(value, lambda _: table.pop(key, None)), share(value)
        return getattr, (entry[1], "value")

    def clear(self) -> None:
        self._shared.clear()


class YattaBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """Under `parallel_config`, one instance serves several `Parallel`s, which may overlap."""

    supports_retrieve_callback = True
    supports_inner_max_num_threads = True

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._lock = threading.RLock()
        self._users = 0
        self._unfinished: set[Future[Any]] = set()
        self._is_broken = False

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        # Below the threads of an outer `Parallel`, each would start a pool of its own.
        if n_jobs is None or (self.nesting_level and not self.in_main_thread()):
            return 1
        return n_jobs if n_jobs > 0 else max(int(joblib.cpu_count()) + 1 + n_jobs, 1)

    def configure(self, n_jobs: int = 1, parallel: object = None, **given: Any) -> int:
        if (n_jobs := self.effective_n_jobs(n_jobs)) == 1:
            raise FallbackToBackend(SequentialBackend(nesting_level=self.nesting_level))
        given = self.backend_kwargs | given
        with self._lock:
            if not self._users:
                env, initargs = self._prepare_worker_env(n_jobs), tuple(given.get("initargs", ()))
                self._options = _PoolOptions(n_jobs, env, given.get("initializer"), initargs)
                self._executor = _take_executor(self._options)
                is_read_only = given.get("mmap_mode") == "r"
                self._arrays = _ArraySharer(given.get("max_nbytes") if is_read_only else None)
            self._users += 1
            self.parallel = parallel
        return n_jobs

    def submit(
        self, func: Callable[[], object], callback: Callable[[Future[Any]], object] | None = None
    ) -> Future[Any]:
        with self._lock:
            # Scripts that use joblib seldom have a `__main__` guard, so no worker may import one.
            future = self._executor.submit(run_batch, Standalone(func, self._arrays.reduce))
            self._unfinished.add(future)
        future.add_done_callback(self._on_done)
        if callback is not None:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()

    def stop_call(self) -> None:
        self._arrays.clear()  # the program may change an array before its next call

    def abort_everything(self, ensure_ready: bool = True) -> None:
        """The workers are kept, unless they cannot start, or run batches that nobody wants."""
        for future in self._unfinished.copy():
            future.cancel()
        if self._is_broken or not all(future.done() for future in self._unfinished.copy()):
            with self._lock:
                self._is_broken = False
                busy, self._executor = self._executor, self._options.make_executor()
            busy.kill_workers()

    def terminate(self) -> None:
        with self._lock:
            if self._users == 1:
                self.reset_batch_stats()
                # An executor that this displaces is dropped, and so shuts itself down.
                _idle[:] = [(self._options, self._executor)]
            self._users = max(self._users - 1, 0)

    def _on_done(self, future: Future[Any]) -> None:
        if not future.cancelled() and isinstance(future.exception(), BrokenStartError):
            self._is_broken = True
        self._unfinished.discard(future)


def run_batch(batch: Any) -> Any:
    register()  # for a nested `Parallel` that names this backend
    return Standalone(batch())  # a result may hold whatever an argument may
