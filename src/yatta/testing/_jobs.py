"""`testing.jobs`: a queue that a test drives by hand."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from yatta import _checks as check
from yatta.jobs import Job, JobQueue
from yatta.jobs._control import QueueControl, queue_control_of
from yatta.runtime import Runtime
from yatta.runtime._control import lifecycle_of
from yatta.testing._inline import inline

_EPOCH = datetime.fromtimestamp(0, UTC)


class ManualQueue:
    """Nothing runs until `run`, and no time passes until `advance`."""

    def __init__(self, control: QueueControl, now: datetime, stack: ExitStack) -> None:
        self._control, self._stack = control, stack
        self._began_at, self._ticks = now, 0
        self._runtime: Runtime | None = None

    @property
    def now(self) -> datetime:
        return self._began_at + timedelta(microseconds=self._ticks)

    def advance(self, ms: float, /) -> None:
        """Move the queue's clock, so that retries, sleeps and schedules fall due."""
        check.duration("ms", ms)
        self._control.declare_schedules()
        self._began_at += timedelta(milliseconds=ms)

    def run(self) -> list[Job]:
        """Run the jobs that are due until none is. Returns those that ended, in that order."""
        runtime = self._runtime = self._runtime or self._start_runtime()
        loop = lifecycle_of(runtime).bridge.session_for_call().loop
        running = asyncio.run_coroutine_threadsafe(self._control.run_until_idle(runtime), loop)
        try:
            return running.result()
        finally:
            running.cancel()

    def _read_clock(self) -> int:
        """It moves a microsecond each time, so that what happens later is later."""
        self._ticks += 1
        return (self.now - _EPOCH) // timedelta.resolution

    def _start_runtime(self) -> Runtime:
        """A copy of the queue's, which is left for the app to start and stop."""
        if self._control.runtime is None:
            raise RuntimeError("To run jobs, a queue needs a runtime: JobQueue(..., runtime=...)")
        own = lifecycle_of(self._control.runtime)
        subsystems = own.running.registered() if own.running else own.settings.subsystems
        runtime = Runtime(replace(own.settings, subsystems=tuple(subsystems)))
        self._stack.enter_context(inline(runtime))
        self._stack.enter_context(runtime.blocking)
        return runtime


@contextmanager
def jobs(queue: JobQueue, /, now: datetime | None = None) -> Iterator[ManualQueue]:
    """Give a queue an empty store in memory and a clock of its own, and run its handlers inline.

    In the block, entering the queue does nothing, so the app's own start-up runs no job.
    """
    if not isinstance(queue, JobQueue):
        raise TypeError(f"jobs() takes a JobQueue, not a {type(queue).__name__}")
    if now is not None and not (isinstance(now, datetime) and now.tzinfo):
        raise TypeError(f"now must be a datetime with a time zone, not {now!r}")
    control = queue_control_of(queue)
    with ExitStack() as stack:
        manual = ManualQueue(control, (now or datetime.now(UTC)).astimezone(UTC), stack)
        stack.enter_context(control.scratch(manual._read_clock, is_manual=True))
        yield manual
