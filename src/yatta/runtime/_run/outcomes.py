"""Unpickles the outcomes of tasks that the scheduler holds: see `Scheduler.hold`."""

from __future__ import annotations

import asyncio
from functools import partial

from yatta._core.scheduler import Scheduler
from yatta._core.task import Task
from yatta._wire import exceptions, values
from yatta._wire.pickling import ImportNeeded, Loader, loads_without_importing
from yatta._wire.values import Packed, unpack
from yatta.runtime._submit.loading import load_after_importing

Loaded = tuple[object, BaseException | None]  # a result, or else an error


def settle(scheduler: Scheduler, task: Task, has_raised: bool, packed: Packed) -> None:
    try:
        loaded = _load(task, has_raised, packed, loads_without_importing)
    except ImportNeeded as needed:
        if task.future is not None:
            settle_after_importing(scheduler, task, has_raised, packed, *needed.args)
    else:
        _settle(scheduler, task, *loaded)


def settle_after_importing(
    scheduler: Scheduler, task: Task, has_raised: bool, packed: Packed, module: str
) -> None:
    """Meanwhile the call can still time out, or be cancelled."""

    async def load_and_settle() -> None:
        loaded = await load_after_importing(module, partial(_load, task, has_raised, packed))
        _settle(scheduler, task, *loaded)

    scheduler.hold(task, on_ended_early=asyncio.create_task(load_and_settle()).cancel)


def cannot_load(task: Task, cause: BaseException) -> BaseException:
    return values.cannot_cross(f"The result of {task.route}", "unpickled in the host", cause)


def _load(task: Task, has_raised: bool, packed: Packed, load: Loader) -> Loaded:
    try:
        if not has_raised:
            return unpack(packed, load), None
        assert isinstance(packed, bytes)
        return None, exceptions.unpack(packed, load)
    except (ImportNeeded, KeyboardInterrupt):
        raise
    except BaseException as cause:
        return None, cannot_load(task, cause)


def _settle(scheduler: Scheduler, task: Task, result: object, error: BaseException | None) -> None:
    if task.future is not None:  # unpickling can run any code, even a `cancel`
        scheduler.settle_held(task, "ok" if error is None else "error", result, error)
