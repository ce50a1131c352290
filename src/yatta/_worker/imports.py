"""Lets an import that a task has begun run to its end.

A module that is interrupted while it is being imported may never import again in that process, as
with NumPy. And if the worker were killed instead, an import that is slower than the deadline would
never finish anywhere. So the interrupt waits, and the host is told to wait too.
"""

from __future__ import annotations

import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import copy_context
from functools import partial
from types import FrameType
from typing import Any

from yatta._task_context import find_context, raise_if_interrupted
from yatta._wire import frames
from yatta._wire.pickling import is_initializing
from yatta._worker.pins import pins
from yatta._worker.variables import BaseVariables

_bootstrap: Any = sys.modules["_frozen_importlib"]
# No public hook spans an import, so these are wrapped. Python calls them, in turn: to import a
# module, to wait for another thread that is importing one, and to finish a `LazyLoader`'s.
_ENTRY_POINTS = (
    (_bootstrap, "_find_and_load"),
    (_bootstrap, "_lock_unlock_module"),
    (vars(importlib.util)["_LazyModule"], "__getattribute__"),
)
_importing_threads: set[int] = set()
_variables: BaseVariables | None = None


def install(variables: BaseVariables) -> None:
    """Watch every import of this process. It must be a worker's own, and not a host."""
    global _variables
    _variables = variables
    for owner, name in _ENTRY_POINTS:
        original = vars(owner)[name]
        setattr(owner, name, _shielded(original))
        os.register_at_fork(after_in_child=partial(setattr, owner, name, original))
    pins.install()


def is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("yatta.")


def in_progress() -> bool:
    """Whether the calling thread is inside `uninterrupted`."""
    return threading.get_ident() in _importing_threads


@contextmanager
def uninterrupted(*, pinned: bool) -> Iterator[None]:
    """Surround an import. `pinned` says that every worker must get the same code for it."""
    task_context = find_context()
    if task_context is None or task_context.request is None or in_progress():
        yield
        return
    task_id, *_ = task_context.request
    before = copy_context()
    _importing_threads.add(threading.get_ident())
    task_context.send(frames.IMPORT_BEGAN, b"", task_id)
    try:
        with pins.for_task(task_context.send, task_id) if pinned else nullcontext():
            yield
        if _variables is not None:
            _variables.keep_changes(before, copy_context())  # since the module runs only once
    finally:
        task_context.send(frames.IMPORT_ENDED, b"", task_id)
        _importing_threads.discard(threading.get_ident())


def _shielded(original: Callable[..., Any]) -> Callable[..., Any]:
    def shielded(subject: Any, *args: Any) -> Any:
        if in_progress() or (type(subject) is str and _is_loaded(subject)):
            return original(subject, *args)
        # If Yatta itself is the importer, it is unpickling a task's function or arguments.
        importer = sys._getframe().f_back
        try:
            with uninterrupted(pinned=importer is not None and is_ours(importer)):
                return original(subject, *args)
        finally:
            raise_if_interrupted()

    # Tracebacks and warnings leave out the frames that have this file name.
    shielded.__code__ = shielded.__code__.replace(co_filename="<frozen importlib._bootstrap>")
    return shielded


def _is_loaded(name: str) -> bool:
    return name in sys.modules and not is_initializing(sys.modules[name])
