"""`jobs.blocking`: a queue's methods, for code with no loop. Any thread may call them."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar, Unpack, overload

from yatta.jobs import _calls as calls
from yatta.jobs._control import QueueControl
from yatta.jobs._job import Job
from yatta.jobs._operations import Filters, HandlerName, change_all
from yatta.jobs._options import JobOptions
from yatta.jobs._rows import NewJob
from yatta.jobs._status import HandlerCounts, count_handlers
from yatta.jobs._stores.enqueue import run_at_once
from yatta.jobs._stores.store import Store
from yatta.jobs._view import WithJobOptions
from yatta.jobs._waiting import block_for, block_for_job
from yatta.runtime._control import Ref

P = ParamSpec("P")
A = TypeVar("A")
T = TypeVar("T")


class BlockingEnqueuer(WithJobOptions["BlockingEnqueuer"]):
    """Enqueues jobs with one set of options."""

    def _view(self, options: JobOptions) -> BlockingEnqueuer:
        return BlockingEnqueuer(self._shared, options)

    @overload
    def enqueue(self, function: Ref, /, *args: Any, **kwargs: Any) -> Job: ...
    @overload
    def enqueue(
        self, function: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs
    ) -> Job: ...
    def enqueue(self, function: Any, /, *args: Any, **kwargs: Any) -> Job:
        """Store a job. It has been committed when this returns, unless there is a `connection`."""
        job = self._new_job(function, args, kwargs)
        return self._insert([job])[0]

    def enqueue_many(
        self, function: Ref | Callable[[A], object], items: Iterable[A], /
    ) -> list[Job]:
        """Store one job for each item, all or none."""
        jobs = list(self._new_jobs(function, items))
        return self._insert(jobs) if jobs else []

    def _insert(self, jobs: Sequence[NewJob]) -> list[Job]:
        connection = self._job_options.connection
        return run_at_once(self._shared.insert(jobs, connection, may_suspend=False))

    def _call(self, call: calls.DatabaseCall[T]) -> T:
        return block_for(self._shared.thread.submit(call))


class BlockingJobQueue(BlockingEnqueuer):
    def __init__(self, shared: QueueControl) -> None:
        super().__init__(shared, shared.defaults)

    def get(self, job_id: str, /) -> Job:
        return self._call(calls.get(job_id))

    def wait(self, job_id: str, /, timeout_ms: float = 0) -> Any:
        """The job's result, once it has ended. A timeout of 0 is none. This never cancels it."""
        if self._shared.is_hosted_on_this_loop():
            raise RuntimeError(
                "This would block the loop that runs the jobs. Use `await jobs.wait`."
            )
        return block_for_job(self._shared.thread, job_id, timeout_ms)

    def cancel(self, job_id: str, /) -> Job:
        """Cancel a job that waits or runs, on whichever host. One that has ended is left alone."""
        return self._call(calls.change(Store.cancel, job_id))

    def retry(self, job_id: str, /, *, accept_changes: bool = False) -> Job:
        """Give a failed or cancelled job fresh attempts. Any other is left alone."""
        return self._call(calls.retry(job_id, accept_changes))

    def send(self, job_id: str, name: str, value: object = None, /) -> Job:
        """Give a workflow an event, which is kept until it calls `receive` with that name."""
        return self._call(calls.send(job_id, name, value))

    def list(
        self, *, limit: int = 50, after: str | None = None, **filters: Unpack[Filters]
    ) -> builtins.list[Job]:
        """Jobs, newest first. For the next page, give the last one's id as `after`."""
        return self._call(calls.newest(self._shared.filter("list", filters), limit, after))

    def retry_all(self, **filters: Unpack[Filters]) -> int:
        """Like the next two, it needs a filter, and returns how many jobs it has changed."""
        return self._change_all("retry", filters)

    def cancel_all(self, **filters: Unpack[Filters]) -> int:
        return self._change_all("cancel", filters)

    def delete_all(self, **filters: Unpack[Filters]) -> int:
        return self._change_all("delete", filters)

    def pause(self, handler: HandlerName, /) -> None:
        """No host begins its jobs, or a whole subsystem's, until `resume`. Running ones go on."""
        self._call(self._shared.pause(handler, Store.pause))

    def resume(self, handler: HandlerName, /) -> None:
        self._call(self._shared.pause(handler, Store.resume))

    def counts(self) -> dict[str, HandlerCounts]:
        """By handler, as "mail.send"."""
        return block_for(self._shared.reader.submit(calls.run(count_handlers, writes=False)))

    def _change_all(self, action: str, filters: Filters) -> int:
        which = self._shared.filter(f"{action}_all", filters)
        return run_at_once(change_all(self._shared.block_for, action, which))
