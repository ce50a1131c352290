"""One attempt at a job, as a call of the runtime."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import Context
from typing import Any, NamedTuple

from yatta._clock import monotonic
from yatta._core.core import Core
from yatta._core.policy import FROM_SEND
from yatta._core.states import ENDED, QUEUED
from yatta._errors import RuntimeClosedError, YattaError
from yatta._wire.specs import JobReply
from yatta.runtime._submit.call import Call
from yatta.runtime._submit.intake import Intake
from yatta.runtime._submit.observer import Observer
from yatta.runtime._submit.options import JobAttempt, Options
from yatta.runtime._submit.router import Ref


class JobRequest(NamedTuple):
    owner: Any  # whatever its caller knows it by
    job_id: str
    attempt: int
    arguments: tuple[object, ...]  # for `_worker.jobs`
    timeout_ms: float
    max_company: int | None  # if it is suspected of a crash: the most calls in its worker
    variables: dict[str, object] | None  # of its enqueuer's context
    trace: dict[str, str] | None


OnStopped = Callable[[list["JobRun"]], None]


def start_jobs(
    core: Core, intake: Intake, ref: Ref, requests: Iterable[JobRequest], on_stopped: OnStopped
) -> list[JobRun]:
    """No queue is too full for a job, since a host claims little more than it can begin."""
    loop, reporter, runs = asyncio.get_running_loop(), _Reporter(on_stopped), []
    empty = Context(), None
    core.scheduler.dispatch_soon()  # so that they share one write
    for owner, job_id, number, arguments, timeout_ms, max_company, variables, trace in requests:
        runs.append(run := JobRun(loop=loop))
        run.core, run.owner, run.timeout_ms, run.reporter = core, owner, timeout_ms, reporter
        attempt = JobAttempt(job_id, number, max_company, run.check_soon, trace)
        options = Options(
            timeout_ms, 0, None, run.note_progress, timing=FROM_SEND, is_counted=True, job=attempt
        )
        try:
            captured = intake.restore(variables) if variables else empty
            run.task = intake.admit(run, ref, arguments, {}, options, captured)
        except YattaError as error:
            run.is_refused = True
            if not run.done():
                run.set_exception(error)
    return runs


class _Reporter:
    """Reports together, in a turn of the loop of their own, the attempts that have stopped."""

    def __init__(self, on_stopped: OnStopped) -> None:
        self._on_stopped = on_stopped
        self._changed: list[JobRun] = []

    def check_soon(self, run: JobRun) -> None:
        if not self._changed:
            run.get_loop().call_soon(self._report)
        self._changed.append(run)

    def _report(self) -> None:
        changed, self._changed = self._changed, []
        if stopped := [run for run in changed if run.note_if_stopped()]:
            self._on_stopped(stopped)


class JobRun(Call):
    """Like any call it ends at its deadline, but it is reported only when its work has stopped.

    A job must not be tried again until then. Use it on the loop.
    """

    owner: Any
    timeout_ms: float
    reporter: _Reporter | None  # until it has been reported
    progress: tuple[float, float | None] | None = None
    is_refused = False  # if so, it has no task
    # These are final once it has stopped. After `cancel` it has no result or error.
    reply: JobReply | None = None
    error: BaseException | None = None
    was_shut_down = False  # or its subsystem was unregistered
    began_at: float | None = None  # on the monotonic clock; None if it certainly did not
    suspects: int | None = None  # if its worker died with it: see `TaskObserver.on_crash`
    _worker_id: str | None = None

    def worker_id(self) -> str | None:
        """Any thread: the worker that has it or had it, if it has been sent to one."""
        worker = None if self.is_refused else self.task.worker
        return worker.id if worker else self._worker_id

    def is_waiting_for_a_job(self) -> bool:
        worker = None if self.is_refused else self.task.worker
        waits = (worker.tasks.get(each) for each in worker.job_waits) if worker else ()
        return any(self.task in task.calls() for task in waits if task)

    def withdraw(self) -> None:
        """End it if it has not begun."""
        if not self.done():
            if (worker := self.task.worker) is not None:
                self.core.scheduler.revoke(worker, monotonic())
                self.core.scheduler.dispatch_soon()
            if self.task.state is QUEUED:
                self.cancel()

    def retire_worker(self) -> None:
        """Keep other tasks away from its worker, which may have to be killed."""
        if not self.is_refused and (worker := self.task.worker) and worker.multitask:
            self.core.retire(worker, monotonic())

    def kill_worker(self, reason: str) -> None:
        """Any thread: kill the worker that holds it; if that is local, without the loop's help."""
        if not self.is_refused and (worker := self.task.worker):
            with suppress(RuntimeError):  # the loop has closed
                kill = self.core.kill
                self.get_loop().call_soon_threadsafe(lambda: kill(worker, reason, monotonic()))
            worker.link.kill_now()

    def cancel(self, msg: object = None) -> bool:
        self.check_soon()
        return super().cancel(msg)

    def set_result(self, result: Any, /) -> None:
        self.reply = result
        super().set_result(None)
        self.check_soon()

    def set_exception(self, error: Any, /) -> None:
        self.error = error
        if isinstance(error, RuntimeClosedError) and not self.is_refused:
            subsystem = self.task.route.subsystem
            self.was_shut_down = subsystem.pool.closed or not subsystem.is_open
        super().set_exception(error)
        self.exception()  # so that asyncio does not log it
        self.check_soon()

    def note_progress(self, done: float, total: float | None) -> None:
        self.progress = done, total

    def check_soon(self) -> None:
        if self.reporter is not None:
            self.reporter.check_soon(self)

    def note_if_stopped(self) -> bool:
        """True only the first time that it has."""
        if self.reporter is None or not (self.is_refused or self.task.state is ENDED):
            return False
        self.reporter = None
        if not self.is_refused and isinstance(seen := self.task.observer, Observer):
            self._worker_id, self.began_at = seen.worker_id, seen.began_at
            self.suspects = seen.suspects
            seen.wake = seen.progress_callback = None  # they refer to this, and make a cycle
        return True
