"""Ends a worker as Python ends a program: joins threads, runs exit hooks, and flushes files.

The interpreter's own finalization will not do. It would copy most of the pages that the worker
shares with its fork server, destroy what preloaded modules made for all workers, and wait for ever
for a stuck thread.
"""

from __future__ import annotations

import atexit
import gc
import logging
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from yatta._clock import monotonic
from yatta._worker import open_files

_JOIN_S = 3.0  # the host kills a worker 4 s after asking it to stop, and the hooks need time too
_CHECK_EVERY_S = 0.01
# The hooks of these modules serve whichever process runs them, so every worker needs them.
_PER_PROCESS_HOOKS = ("weakref", "multiprocessing.util", "coverage.control")

_preloaded_finalizers: list[Any] = []
_preloaded_files: list[weakref.ref[Any]] = []


class _OwnedHook:
    """An `atexit` hook that runs only in the process that registered it."""

    def __init__(self, hook: Callable[..., object]) -> None:
        self._hook = hook
        self._pid = os.getpid()

    def __call__(self, /, *args: object, **kwargs: object) -> None:
        if os.getpid() == self._pid:
            self._hook(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return self._hook == other  # so that `atexit.unregister` finds it

    def __hash__(self) -> int:
        return hash(self._hook)


class _StopWaiting(BaseException):
    """Breaks the main thread out of joining the others."""


@contextmanager
def preloading() -> Iterator[None]:
    """Leave the clean-up of what is imported in this block to the fork server alone.

    Hooks from before it, such as coverage.py's, run in every worker, as in any new Python.
    """
    register = atexit.register

    def register_owned(hook: Any, /, *args: object, **kwargs: object) -> Any:
        is_per_process = getattr(hook, "__module__", None) in _PER_PROCESS_HOOKS
        register(hook if is_per_process else _OwnedHook(hook), *args, **kwargs)
        return hook

    atexit.register = register_owned
    try:
        yield
    finally:
        atexit.register = register
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        if finalizer.atexit:
            finalizer.atexit = False
            _preloaded_finalizers.append(finalizer)
    gc.unfreeze()  # a module may have frozen its objects, which hides them from the search
    files = open_files.find()
    open_files.flush(files)  # or each worker would write its own copy of what they hold
    _preloaded_files.extend(map(weakref.ref, files))


def exit_fork_server() -> NoReturn:
    for finalizer in _preloaded_finalizers:
        finalizer.atexit = True
    atexit._run_exitfuncs()
    open_files.finish(_living_preloaded_files())
    os._exit(0)


def exit_worker(handler_thread_prefix: str) -> NoReturn:
    """Exit. The threads whose names have this prefix ran calls that have ended, and are left."""
    if threading.active_count() > 1:
        _join_threads(handler_thread_prefix)
    if process := sys.modules.get("multiprocessing.process"):
        # Its exit hook ends every child that it knows of, even those of the fork server.
        children = process._children
        children -= {child for child in children if child._parent_pid != os.getpid()}
    atexit._run_exitfuncs()
    threading.excepthook = lambda _: None  # a daemon thread may find its file closed
    open_files.finish(open_files.find())
    open_files.flush([*_living_preloaded_files(), sys.stdout, sys.stderr])
    os._exit(0)


def _living_preloaded_files() -> list[Any]:
    return [file for ref in _preloaded_files if (file := ref()) is not None]


def _join_threads(handler_thread_prefix: str) -> None:
    """Shut down thread pools and join the threads that are not daemons, for a limited time."""
    give_up_at = monotonic() + _JOIN_S
    left_behind: list[str] = []
    unraisable_hook = sys.unraisablehook

    def check(*_: object) -> None:
        main = threading.main_thread()
        names = [t.name for t in threading.enumerate() if not t.daemon and t is not main]
        awaited = [name for name in names if not name.startswith(handler_thread_prefix)]
        if (names and not awaited) or monotonic() > give_up_at:
            left_behind.extend(awaited)
            signal.signal(signal.SIGALRM, lambda *_: None)
            sys.unraisablehook = lambda _: None  # Python 3.13 prints the exception, and returns
            raise _StopWaiting

    # Python's own routine also wakes the threads that wait for the main one to end. It takes no
    # timeout, and must run on the main thread, so only a signal can cut it short.
    with suppress(_StopWaiting):
        signal.signal(signal.SIGALRM, check)
        signal.setitimer(signal.ITIMER_REAL, _CHECK_EVERY_S, _CHECK_EVERY_S)
        with suppress(Exception):
            threading._shutdown()  # type: ignore[attr-defined]
        signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0)
    sys.unraisablehook = unraisable_hook
    if left_behind:
        logging.getLogger("yatta").warning(
            "A worker waited %g s for its threads to end, and exits without them: %s. "
            "Stop them in `teardown`, or make them daemons.",
            _JOIN_S,
            ", ".join(left_behind),
        )
