"""One attempt at a job, as a task of the runtime."""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any

from yatta._core.batches import Membership
from yatta._core.core import Core
from yatta._core.task import FROM_SEND, Route, Task
from yatta._errors import RuntimeClosedError
from yatta._wire.specs import Extras
from yatta._wire.values import Packed
from yatta.runtime._submit.observer import log_record

# Whatever its caller knows it by; its id and the attempt's number; its arguments, as JSON; its
# timeout; and, if it is suspected of a crash, the most calls that may share its worker.
JobRequest = tuple[Any, tuple[str, int], str, float, int | None]


class JobGroup:
    """Attempts that were started together. Those that stop in one turn of the loop are reported
    together, in a turn of their own."""

    def __init__(
        self,
        core: Core,
        loop: asyncio.AbstractEventLoop,
        on_stopped: Callable[[list[JobRun]], None],
    ) -> None:
        self.core = core
        self.loop = loop
        self._on_stopped = on_stopped
        self._changed: list[JobRun] = []

    def check_soon(self, run: JobRun) -> None:
        if not self._changed:
            self.loop.call_soon(self._report)
        self._changed.append(run)

    def _report(self) -> None:
        changed, self._changed, stopped = self._changed, [], []
        for run in changed:
            if run.observer is not None and run.future is None and run.worker is None:
                run.observer = None  # it refers to itself
                stopped.append(run)
                if run.stopped_future is not None and not run.stopped_future.done():
                    run.stopped_future.set_result(None)
        if stopped:
            self._on_stopped(stopped)


class JobRun(Task):
    """A task that is its own future and observer. Use it on the loop.

    Unlike a call, which ends at its deadline, it ends only when its work has stopped: a job must
    not be tried again until then.
    """

    __slots__ = (
        "_group", "_is_withdrawn", "_worker_id", "began_at", "error", "extras", "owner", "progress",
        "result", "stopped_future", "suspects", "was_shut_down",
    )  # fmt: skip

    def __init__(
        self,
        group: JobGroup,
        route: Route,
        owner: Any,
        identity: tuple[str, int],
        timeout_ms: float,
        max_company: int | None,
    ) -> None:
        super().__init__(route, None, self, timeout_ms, 0)
        batching = route.batching
        if not (batching or route.subsystem.pool.multitask):
            max_company = None  # it has its worker to itself anyway
        self.queue = route.subsystem.queue(None, None, batching, True, max_company)
        if batching is not None and identity[1] > 1:
            self.membership = Membership(group=object())  # it may have made its last batch raise
        self.timing = FROM_SEND
        self.observer = self
        self.owner = owner
        self.extras = Extras(False, False, True, None, None, identity)
        self.progress: tuple[float, float | None] | None = None
        # These are final once it has stopped. After `cancel` it has no result or error.
        self.result: str | None = None  # JSON, or `UNSTORED` and the reason
        self.error: BaseException | None = None
        self.began_at: float | None = None  # on the monotonic clock; None if it certainly did not
        self.suspects: int | None = None  # if its worker died with it: see `Task.note_crash`
        self.was_shut_down = False  # or its subsystem was unregistered
        self.stopped_future: asyncio.Future[None] | None = None
        self._group = group
        self._worker_id: str | None = None
        self._is_withdrawn = False

    def worker_id(self) -> str | None:
        """Any thread: the worker that has it or had it, if it has been sent to one."""
        worker = self.worker
        return worker.id if worker else self._worker_id

    def is_waiting_for_a_job(self) -> bool:
        worker = self.worker
        waits = (worker.tasks.get(each) for each in worker.job_waits) if worker else ()
        return any(self in task.calls() for task in waits if task)

    def stopped(self) -> asyncio.Future[None]:
        """For the runtime to wait on. Ask only before it has stopped."""
        self.stopped_future = self.stopped_future or self._group.loop.create_future()
        return self.stopped_future

    def withdraw(self) -> None:
        """End it if it has not begun."""
        scheduler = self._group.core.scheduler
        if self.worker is not None:
            scheduler.revoke(self.worker, monotonic())
            scheduler.dispatch_soon()
        if not self.started:
            self.cancel()

    def cancel(self) -> None:
        if self.future is not None:
            self._is_withdrawn = True
            self._group.core.cancel(self, monotonic())
            self._group.check_soon(self)

    def retire_worker(self) -> None:
        """Keep other tasks away from its worker, which may have to be killed."""
        if self.worker is not None and self.worker.multitask:
            self._group.core.retire(self.worker, monotonic())

    def kill_worker(self, reason: str) -> None:
        """Any thread: kill the worker that holds it; if that is local, without the loop's help."""
        if worker := self.worker:
            core, loop = self._group.core, self._group.loop
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(lambda: core.kill(worker, reason, monotonic()))
            worker.link.kill_now()

    def refuse(self, error: BaseException) -> None:
        self.future = self.payload = None
        self.set_exception(error)

    # From the core and the link.

    def done(self) -> bool:
        return self._is_withdrawn

    def set_result(self, result: Any, /) -> None:
        self.result = result
        self._group.check_soon(self)

    def set_exception(self, error: BaseException, /) -> None:
        subsystem = self.route.subsystem
        is_closing = subsystem.pool.closed or not subsystem.is_open
        self.error, self.was_shut_down = error, is_closing and isinstance(error, RuntimeClosedError)
        self._group.check_soon(self)

    def release(self) -> None:
        self.worker = None
        self._group.check_soon(self)  # another machine may give back one that has been settled

    def note_crash(self, suspects: int) -> None:
        assert self.worker is not None
        self.suspects, self._worker_id = suspects, self.worker.id
        self.began_at = self.worker.began_at(self)

    def on_release(self, worker_id: str, began_at: float) -> None:
        if self.worker is None:  # else its worker has died, and may have held it unclaimed
            self._worker_id, self.began_at = worker_id, began_at
            if self.result is None:
                self._group.check_soon(self)

    def on_progress(self, body: bytes) -> None:
        self.progress = pickle.loads(body)

    def on_log(self, body: bytes) -> None:
        log_record(body)

    def on_item(self, item: Packed) -> None:
        raise AssertionError("a job is no stream")
