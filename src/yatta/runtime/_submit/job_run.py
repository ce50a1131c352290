"""One attempt at a job, as a task of the runtime."""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from yatta._core.batches import Membership
from yatta._core.core import Core
from yatta._core.task import FROM_SEND, Route, Task
from yatta._errors import RuntimeClosedError, WorkerCrashError
from yatta._wire import values
from yatta._wire.specs import Extras
from yatta._wire.values import Packed, Payload
from yatta.runtime._submit.observer import log_record


class JobRun:
    """The core's `Future` and `TaskObserver` for a job. Use it on the loop.

    Unlike a call, which ends at its deadline, it ends only when its work has stopped: a job must
    not be tried again until then. `on_stopped` is called once, in a turn of the loop of its own.
    """

    __slots__ = (
        "_core", "_is_check_due", "_is_withdrawn", "_loop", "_on_stopped", "_stopped", "_task",
        "_worker_id", "began_at", "error", "extras", "has_begun", "progress", "result",
        "stopped_at", "was_shut_down",
    )  # fmt: skip

    def __init__(
        self,
        core: Core,
        loop: asyncio.AbstractEventLoop,
        identity: tuple[str, int],
        on_stopped: Callable[[JobRun], None],
    ) -> None:
        self.extras = Extras(reports_progress=True, job=identity)
        self.progress: tuple[float, float | None] | None = None
        # These are final once `on_stopped` is called. After `cancel` it has no result or error.
        self.result: str | None = None  # JSON, or `UNSTORED` and the reason
        self.error: BaseException | None = None
        self.was_shut_down = False  # or its subsystem was unregistered
        self.has_begun = False  # False is certain
        self.began_at = self.stopped_at = 0.0  # on the monotonic clock
        self._core = core
        self._loop = loop
        self._on_stopped: Callable[[JobRun], None] | None = on_stopped
        self._task: JobTask | None = None
        self._stopped: asyncio.Future[None] | None = None
        self._worker_id: str | None = None
        self._is_withdrawn = self._is_check_due = False

    def begin(self, route: Route, payload: Payload, timeout_ms: float) -> None:
        self._task = task = JobTask(route, payload, self, timeout_ms)
        if route.batching is not None:
            # Only the job queue may begin an attempt. A retry may be at fault, so it runs alone.
            assert self.extras.job is not None
            group = None if self.extras.job[1] == 1 else self
            task.membership = Membership(group=group, may_rerun=False)
        self._core.scheduler.dispatch_soon()  # jobs are claimed in bulk, and can share one write
        self._core.scheduler.accept(task, monotonic(), is_counted=True)

    def worker_id(self) -> str | None:
        """Any thread: the worker that has it or had it, if it has been sent to one."""
        worker = self._task and self._task.worker
        return worker.id if worker else self._worker_id

    def stopped(self) -> asyncio.Future[None]:
        """For the runtime to wait on. Ask only before it has stopped."""
        self._stopped = self._stopped or self._loop.create_future()
        return self._stopped

    def withdraw(self) -> None:
        """End it if it has not begun."""
        if (task := self._task) is not None:
            if task.worker is not None:
                self._core.scheduler.revoke(task.worker, monotonic())
                self._core.scheduler.dispatch_soon()
            if not task.started:
                self.cancel()

    def cancel(self) -> None:
        if (task := self._task) is not None and task.future is not None:
            self._is_withdrawn = True
            self._core.cancel(task, monotonic())
            self.check_soon()

    def kill_worker(self, reason: str) -> None:
        """Any thread: kill the worker that holds it; if that is local, without the loop's help."""
        if worker := self._task and self._task.worker:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(
                    lambda: self._core.kill(worker, reason, monotonic())
                )
            worker.link.kill_now()

    def refuse(self, error: BaseException) -> None:
        self.error, self._task = error, None
        self.was_shut_down = isinstance(error, RuntimeClosedError)
        self.check_soon()

    # From the core and the link.

    def done(self) -> bool:
        return self._is_withdrawn

    def set_result(self, result: object, /) -> None:
        assert isinstance(result, str)
        self.result, self.has_begun = result, True
        self.check_soon()

    def set_exception(self, error: BaseException, /) -> None:
        assert self._task is not None
        subsystem = self._task.route.subsystem
        self.error = error
        self.has_begun |= isinstance(error, WorkerCrashError) and error.started
        is_closing = subsystem.pool.closed or not subsystem.is_open
        self.was_shut_down = is_closing and isinstance(error, RuntimeClosedError)
        self.check_soon()

    def on_item(self, item: Packed) -> None:
        raise AssertionError("a job is no stream")

    def on_progress(self, body: bytes) -> None:
        self.progress = pickle.loads(body)

    def on_log(self, body: bytes) -> None:
        log_record(body)

    def on_release(self, worker_id: str, began_at: float) -> None:
        assert self._task is not None
        self._worker_id, self.began_at = worker_id, began_at
        # A worker that has died may hold it unclaimed. The error, if one follows, will say.
        self.has_begun |= self._task.future is None or self._task.worker is None
        self.check_soon()

    def check_soon(self) -> None:
        if not self._is_check_due:
            self._is_check_due = True
            self._loop.call_soon(self._check_stopped)

    def _check_stopped(self) -> None:
        self._is_check_due = False
        task, on_stopped = self._task, self._on_stopped
        if on_stopped and (task is None or (task.future is None and task.worker is None)):
            if task is not None:
                task.observer = None  # they refer to each other
            self._task = self._on_stopped = None
            self.stopped_at = monotonic()
            if self._stopped is not None and not self._stopped.done():
                self._stopped.set_result(None)
            on_stopped(self)


class JobTask(Task):
    __slots__ = ()

    def __init__(self, route: Route, payload: Payload, run: JobRun, timeout_ms: float) -> None:
        super().__init__(route, payload, run, timeout_ms, retries=0)
        self.observer = run
        self.timing = FROM_SEND
        self.size_bytes = values.size_of(payload)
        self.queue = route.subsystem.queue(batching=route.batching, is_for_jobs=True)

    def release(self) -> None:
        super().release()
        if isinstance(self.observer, JobRun):
            self.observer.check_soon()  # another machine may give back one that has been settled
