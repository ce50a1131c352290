"""`Backend`: stores each of Django's tasks as a job, whose subsystem is the task's queue."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

from asgiref.sync import sync_to_async
from django.core import checks
from django.db import connections
from django.tasks import Task, TaskResult
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import InvalidTask, InvalidTaskBackend, TaskResultDoesNotExist
from django.tasks.signals import task_enqueued
from django.utils import timezone
from django.utils.module_loading import import_string

from yatta._wire.job_policy import policy_of
from yatta.django._checks import check_subsystems, check_transaction_modes
from yatta.django._declared import find_tasks
from yatta.django._results import as_stored, result_of
from yatta.django._transactions import PendingJob, enqueue_in_transaction
from yatta.jobs import Job, JobNotFoundError, JobQueue
from yatta.jobs._control import queue_control_of
from yatta.runtime import ref

_JOB_OPTIONS = ("max_attempts", "backoff_ms", "timeout_ms")
_OPTIONS = ("jobs", "modules", "database", *_JOB_OPTIONS)

# Django makes a backend for each thread, and they all share this.
_cached_tasks = cache(find_tasks)


class Backend(BaseTaskBackend):  # type: ignore[misc]
    """A `django.tasks` backend over the `JobQueue` that `OPTIONS["jobs"]` names."""

    supports_defer = supports_async_task = supports_get_result = supports_priority = True

    def __init__(self, alias: str, params: Mapping[str, Any]) -> None:
        # This runs at the first `@task`, perhaps while models load, so it imports nothing.
        super().__init__(alias, params)
        if unknown := [name for name in self.options if name not in _OPTIONS]:
            raise self._invalid(f"has no {unknown[0]!r}. It takes {', '.join(_OPTIONS)}")
        if not isinstance(self.options.get("jobs"), str):
            raise self._invalid('needs "jobs": the dotted path of a JobQueue, as "shop.jobs.jobs"')
        modules = self.options.get("modules", ())
        if not (isinstance(modules, list | tuple) and all(isinstance(m, str) for m in modules)):
            raise self._invalid(f'needs "modules" to be a list of dotted names, not {modules!r}')
        self._modules = tuple(modules)
        self._database = self.options.get("database")
        if self._database is not None and self._database not in list(connections):
            raise self._invalid('needs "database" to be an alias in DATABASES, such as "default"')

    @cached_property
    def _jobs(self) -> JobQueue:
        path = self.options["jobs"]
        if "://" in path or "." not in path:  # not quoted, because it may hold a password
            raise self._invalid('needs "jobs" to be the dotted path of a JobQueue')
        try:
            jobs = import_string(path)
        except ImportError as error:
            raise self._invalid(f"names {path!r}, which cannot be imported: {error}") from error
        if not isinstance(jobs, JobQueue):
            raise self._invalid(f"names {path!r}, a {type(jobs).__name__} and not a JobQueue")
        return jobs

    def enqueue(self, task: Task, args: Sequence[Any], kwargs: Mapping[str, Any]) -> TaskResult:
        pending = self._pending(task, args, kwargs)
        job = enqueue_in_transaction(pending, self._database) or pending.enqueue()
        task_enqueued.send(type(self), task_result=(result := result_of(job, task)))
        return result

    async def aenqueue(
        self, task: Task, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> TaskResult:
        pending = self._pending(task, args, kwargs)
        # Django's connections, and so any transaction, belong to the thread that runs the queries.
        job = await sync_to_async(enqueue_in_transaction)(pending, self._database)
        job = job or await pending.aenqueue()
        await task_enqueued.asend(type(self), task_result=(result := result_of(job, task)))
        return result

    def get_result(self, result_id: str) -> TaskResult:
        try:
            return self._result_of(self._jobs.blocking.get(str(result_id)))
        except JobNotFoundError as error:
            raise TaskResultDoesNotExist(str(error)) from None

    async def aget_result(self, result_id: str) -> TaskResult:
        try:
            return self._result_of(await self._jobs.get(str(result_id)))
        except JobNotFoundError as error:
            raise TaskResultDoesNotExist(str(error)) from None

    def check(self, **kwargs: object) -> Iterator[checks.CheckMessage]:
        try:
            self._jobs.options(**self._job_options())
        except (InvalidTaskBackend, TypeError, ValueError) as error:
            yield checks.Error(str(error), id="yatta.E001")
            return
        queue = queue_control_of(self._jobs)
        # With no QUEUES, Django allows any name, so those that the tasks declare are checked.
        names = self.queues or {
            task.queue_name
            for task in _cached_tasks(self._modules).values()
            if task.backend == self.alias
        }
        yield from check_subsystems(queue, names)
        yield from check_transaction_modes(queue)

    def _pending(self, task: Task, args: Sequence[Any], kwargs: Mapping[str, Any]) -> PendingJob:
        self.validate_task(task)
        declared = self._declared(task.module_path)
        if declared is None or declared.func is not task.func:
            raise InvalidTask(
                f"Workers would not find {task.module_path}. Declare it in, or import it into, an "
                f'installed app\'s tasks module; or add its module to OPTIONS["modules"] in TASKS.'
            )
        if (run_at := task.run_after) is not None and timezone.is_naive(run_at):
            run_at = timezone.make_aware(run_at, timezone.get_default_timezone())
        own = policy_of(task.func)._asdict()  # what `@job` says comes before OPTIONS
        options = {name: value for name, value in self._job_options().items() if own[name] is None}
        options |= {"priority": int(task.priority), "run_at": run_at}
        handler = ref(task.queue_name, task.module_path)
        return PendingJob(self._jobs, options, handler, as_stored(args), as_stored(kwargs))

    def _job_options(self) -> dict[str, Any]:
        return {name: self.options.get(name) for name in _JOB_OPTIONS}

    def _declared(self, path: str) -> Task | None:
        if path not in _cached_tasks(self._modules):
            _cached_tasks.cache_clear()  # a module may have been only half imported
        return _cached_tasks(self._modules).get(path)

    def _result_of(self, job: Job) -> TaskResult:
        task = self._declared(job.handler)
        if task is None or (self.queues and job.graph_id not in self.queues):
            raise TaskResultDoesNotExist(f"Job {job.id} is not a task that this backend has.")
        return result_of(job, task.using(backend=self.alias, queue_name=job.graph_id))

    def _invalid(self, problem: str) -> Exception:
        error: Exception = InvalidTaskBackend(f'TASKS[{self.alias!r}]["OPTIONS"] {problem}.')
        return error
