"""Lets an import that a task has begun run to its end.

A module that is interrupted while it is being imported may never import again in that process, as
with NumPy. And if the worker were killed instead, an import that is slower than the deadline would
never finish anywhere. So the interrupt waits, and the host is told to wait too.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import copy_context
from typing import Any

from yatta._task_context import find_context, raise_if_interrupted
from yatta._wire import frames
from yatta._worker.pins import pins
from yatta._worker.variables import BaseVariables

_bootstrap: Any = sys.modules["_frozen_importlib"]
# Python calls this for every import of a module that is not loaded. No public hook spans an import.
_original_find_and_load = _bootstrap._find_and_load
_importing_threads: set[int] = set()
_variables: BaseVariables | None = None


def install(variables: BaseVariables) -> None:
    """Watch every import of this process. It must be a worker's own, and not a host."""
    global _variables
    _variables = variables
    # Tracebacks and warnings leave out the frames that have this file name.
    _find_and_load.__code__ = _find_and_load.__code__.replace(
        co_filename=_original_find_and_load.__code__.co_filename
    )
    _bootstrap._find_and_load = _find_and_load
    os.register_at_fork(
        after_in_child=lambda: setattr(_bootstrap, "_find_and_load", _original_find_and_load)
    )
    pins.install()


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


def _find_and_load(name: str, import_: Any) -> Any:
    if in_progress() or _is_loaded(name):
        return _original_find_and_load(name, import_)
    # If Yatta itself is the importer, it is unpickling a task's function or arguments.
    importer = sys._getframe().f_back
    is_ours = importer is not None and str(importer.f_globals.get("__name__")).startswith("yatta.")
    try:
        with uninterrupted(pinned=is_ours):
            return _original_find_and_load(name, import_)
    finally:
        raise_if_interrupted()


def _is_loaded(name: str) -> bool:
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return name in sys.modules and not getattr(spec, "_initializing", False)
