"""Unpickles the outcome of a task that its worker has returned, and settles the task with it."""

from __future__ import annotations

from functools import partial
from typing import Any

from yatta._core.model import Task
from yatta._core.scheduler import Scheduler
from yatta._wire import exceptions, values
from yatta._wire.values import Packed
from yatta.runtime._submit.loading import load_then


def settle(scheduler: Scheduler, task: Task, has_raised: bool, packed: Packed) -> None:
    """If that has to wait for an import, the call can meanwhile time out, or be cancelled."""

    def on_loaded(value: Any, failure: BaseException | None) -> None:
        if task.is_settled:  # unpickling can run any code, even a `cancel`
            return
        scheduler.stop_holding(task)
        if failure is not None:
            what = f"The result of {task.route}"
            value = values.cannot_cross(what, "unpickled in the host", failure)
        if has_raised or failure is not None:
            scheduler.settle(task, "error", None, value)
        else:
            scheduler.settle(task, "ok", value)

    unpack: Any = exceptions.unpack if has_raised else values.unpack
    loading = load_then(partial(unpack, packed), on_loaded)
    if loading is not None and not task.is_settled:
        scheduler.hold(task, on_ended_early=loading.cancel)
