"""A job, as `django.tasks` describes it."""

from __future__ import annotations

import builtins
import json
import re
import sys
from copy import copy
from datetime import datetime
from typing import Any

from django.conf import settings
from django.tasks import Task, TaskResult, TaskResultStatus
from django.tasks.base import TaskError
from django.utils import timezone
from django.utils.json import normalize_json

from yatta import _errors
from yatta.jobs import Job
from yatta.jobs._control import stored_result

_STATUSES = {
    "running": TaskResultStatus.RUNNING,
    "done": TaskResultStatus.SUCCESSFUL,
    "failed": TaskResultStatus.FAILED,
    "cancelled": TaskResultStatus.FAILED,
}
_CANCELLED = "yatta.jobs.JobCancelledError"


class StoredTaskError(TaskError):  # type: ignore[misc]
    """Django's would import the class, whose path here comes from a row."""

    __slots__ = ()

    @property
    def exception_class(self) -> type[BaseException]:
        path = self.exception_class_path
        module, names = path, list[str]()
        while module and module not in sys.modules:
            module, _, name = module.rpartition(".")
            names.insert(0, name)
        found: Any = sys.modules.get(module)
        for name in names:  # not `getattr`, with which a module can import lazily
            found = getattr(found, "__dict__", {}).get(name)
        if not (isinstance(found, type) and issubclass(found, BaseException)):
            raise ValueError(f"{path!r} is not an exception that this process has imported.")
        return found


class StoredTaskResult(TaskResult):  # type: ignore[misc]
    """For a value that was too large to store, it holds the error, which `refresh` also copies."""

    __slots__ = ()

    @property
    def return_value(self) -> Any:
        if isinstance(value := super().return_value, _errors.PayloadError):
            raise copy(value)
        return value


def as_stored(value: object) -> Any:
    """As a `JSONField` would store it: a `TextChoices` becomes its text, and so does a key."""
    return json.loads(json.dumps(normalize_json(value), allow_nan=False))


def result_of(job: Job, task: Task) -> TaskResult:
    attempts = job.attempts
    errors = [
        StoredTaskError(
            exception_class_path=_class_path(error.type_name, error.traceback),
            traceback=error.traceback or f"{error.type_name}: {error.message}\n",
        )
        for each in attempts
        if (error := each.error)
    ]
    if job.state == "cancelled" and not (errors and errors[-1].exception_class_path == _CANCELLED):
        why = "JobCancelledError: The job was cancelled.\n"
        errors.append(StoredTaskError(exception_class_path=_CANCELLED, traceback=why))
    result = StoredTaskResult(
        task=task,
        id=job.id,
        status=_STATUSES.get(job.state, TaskResultStatus.READY),
        enqueued_at=_project_time(job.enqueued_at),
        started_at=_project_time(attempts[0].began_at if attempts else None),
        last_attempted_at=_project_time(attempts[-1].began_at if attempts else None),
        finished_at=_project_time(job.ended_at),
        args=job.args,
        kwargs=job.kwargs,
        backend=task.backend,
        errors=errors,
        worker_ids=[each.worker_id or "" for each in attempts],
    )
    if job.state == "done":
        try:
            change(result, _return_value=stored_result(job))
        except _errors.PayloadError as dropped:
            change(result, _return_value=dropped.with_traceback(None))
    return result


def change(result: TaskResult, **fields: object) -> None:
    """A `TaskResult` is frozen, and Django's own backends change it in this way."""
    for name, value in fields.items():
        object.__setattr__(result, name, value)


def _class_path(type_name: str, traceback: str) -> str:
    """A job keeps only the name of an error's class. Its traceback has the module too."""
    if type_name == "HostLost":  # nothing was raised
        return "yatta.jobs.JobFailedError"
    if type_name in ("GiveUp", "JobCancelledError"):
        return f"yatta.jobs.{type_name}"
    pattern = rf"^(?:  \| )?((?:[\w<>]+\.)*{re.escape(type_name)})(?::|$)"
    path: str = [type_name, *re.findall(pattern, traceback, re.MULTILINE)][-1]
    if (name := path.removeprefix("yatta._errors.")) in vars(_errors):
        return f"yatta.{name}"
    return f"builtins.{path}" if path in vars(builtins) else path


def _project_time(moment: datetime | None) -> datetime | None:
    if moment is None or settings.USE_TZ:
        return moment
    naive: datetime = timezone.make_naive(moment, timezone.get_default_timezone())
    return naive
