"""In a worker: runs one of Django's tasks as a job, with its context and its signals."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from inspect import iscoroutinefunction
from typing import Any

from asgiref.sync import sync_to_async
from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from django.tasks import Task, TaskContext, TaskResult, TaskResultStatus, task_backends
from django.tasks.base import TaskError
from django.tasks.exceptions import TaskResultDoesNotExist
from django.tasks.signals import task_finished, task_started
from django.utils import timezone

from yatta._task_context import current_task
from yatta._wire.job_policy import policy_of
from yatta._worker import hooks
from yatta._worker.calls import invoke
from yatta.django._backend import Backend
from yatta.django._declared import find_tasks
from yatta.django._results import as_stored, change
from yatta.jobs import GiveUp, Later


def handlers_of_project() -> dict[str, Callable[..., Any]]:
    if not apps.ready:
        raise ImproperlyConfigured(
            'Django is not set up here. Give the runtime preload=["yatta.django.setup"].'
        )
    backends = [each for each in task_backends.all() if isinstance(each, Backend)]
    if not backends:
        raise ImproperlyConfigured('No entry in TASKS has "BACKEND": "yatta.django.Backend".')
    tasks = find_tasks(name for each in backends for name in each.options.get("modules", ()))
    return {path: _handler(task, backends) for path, task in tasks.items()}


def _handler(task: Task, backends: Sequence[Backend]) -> Callable[..., Any]:
    # A job does not say through which backend it came, so each is asked, the task's own first.
    backends = sorted(backends, key=lambda each: each.alias != task.backend)

    def run(*args: Any, **kwargs: Any) -> Any:
        sender, result = _find_result(task, backends)
        _begin(result)
        task_started.send_robust(sender, task_result=result)
        try:
            # Through `invoke`, or a deadline would take the task for Yatta's own code and spare it.
            value = _succeed(result, invoke(task.func, _arguments(result, args), kwargs))
        except Later:
            raise  # it has not finished
        except BaseException as error:
            _fail(result, error)
            task_finished.send_robust(sender, task_result=result)
            raise
        task_finished.send_robust(sender, task_result=result)
        return value

    async def run_async(*args: Any, **kwargs: Any) -> Any:
        sender, result = await _find_result_async(task, backends)
        _begin(result)
        await task_started.asend_robust(sender, task_result=result)
        try:
            value = _succeed(result, await task.func(*_arguments(result, args), **kwargs))
        except Later:
            raise  # it has not finished
        except BaseException as error:
            _fail(result, error)
            await task_finished.asend_robust(sender, task_result=result)
            raise
        await task_finished.asend_robust(sender, task_result=result)
        return value

    # An inline worker has no hooks to close its connections. One that was left open would keep
    # Django from dropping the test database.
    def run_inline(*args: Any, **kwargs: Any) -> Any:
        try:
            return run(*args, **kwargs)
        finally:
            connections.close_all()

    async def run_inline_async(*args: Any, **kwargs: Any) -> Any:
        try:
            return await run_async(*args, **kwargs)
        finally:
            await sync_to_async(connections.close_all)()

    handler = run if hooks.installed else run_inline
    if iscoroutinefunction(task.func):
        handler = run_async if hooks.installed else run_inline_async
    vars(handler)["_yatta_job"] = policy_of(task.func)
    return handler


def _find_result(task: Task, backends: Sequence[Backend]) -> tuple[type, TaskResult]:
    for backend in backends:
        try:
            if _is_this_job(result := backend.get_result(_job_id(task)), task):
                return type(backend), result
        except TaskResultDoesNotExist:
            continue
    raise _not_found(task)


async def _find_result_async(task: Task, backends: Sequence[Backend]) -> tuple[type, TaskResult]:
    for backend in backends:
        try:
            if _is_this_job(result := await backend.aget_result(_job_id(task)), task):
                return type(backend), result
        except TaskResultDoesNotExist:
            continue
    raise _not_found(task)


def _job_id(task: Task) -> str:
    if (job_id := current_task().job_id) is None:
        raise RuntimeError(f"{task.module_path} runs only as a job. Use its `enqueue`.")
    return job_id


def _is_this_job(result: TaskResult, task: Task) -> bool:
    return result.task.func is task.func and result.status == TaskResultStatus.RUNNING


def _not_found(task: Task) -> Exception:
    return LookupError(
        f"No backend in TASKS has job {_job_id(task)} running. Unless it was just cancelled, check "
        f"that one names this host's JobQueue, and has {current_task().graph_id!r} in its QUEUES."
    )


def _begin(result: TaskResult) -> None:
    """The host has yet to store this attempt's worker, and a job keeps only its last attempts."""
    this = current_task()
    earlier = result.worker_ids[:-1]
    forgotten = [""] * (this.attempt - 1 - len(earlier))
    change(result, worker_ids=[*forgotten, *earlier, this.worker_id])


def _arguments(result: TaskResult, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (TaskContext(task_result=result), *args) if result.task.takes_context else args


def _succeed(result: TaskResult, returned: object) -> Any:
    try:
        value = as_stored(returned)
    except (TypeError, ValueError) as error:
        # Django counts this as a failure. Another attempt would only repeat the task's effects.
        raise GiveUp(f"Its return value cannot be stored: {error}") from error
    status = TaskResultStatus.SUCCESSFUL
    change(result, status=status, finished_at=timezone.now(), _return_value=value)
    return value


def _fail(result: TaskResult, error: BaseException) -> None:
    path = f"{type(error).__module__}.{type(error).__qualname__}"
    text = "".join(traceback.format_exception(error))
    result.errors.append(TaskError(exception_class_path=path, traceback=text))
    change(result, status=TaskResultStatus.FAILED, finished_at=timezone.now())
