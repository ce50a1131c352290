"""A job queue's life inside a service. Only an app that has jobs imports this."""

from __future__ import annotations

import asyncio

from yatta.jobs import JobQueue
from yatta.jobs._control import queue_control_of
from yatta.runtime import Runtime


def check_queue(jobs: object, runtime: Runtime | None) -> None:
    if not isinstance(jobs, JobQueue):
        # Only its type is named: it may be a URL with a password.
        raise TypeError(f"jobs must be a yatta.jobs.JobQueue, not a {type(jobs).__name__}")
    if runtime is not None and (own := queue_control_of(jobs).runtime) is not runtime:
        has = "no runtime" if own is None else "another runtime"
        raise ValueError(
            f"The queue in jobs= has {has}. Give it the middleware's: "
            "JobQueue(..., runtime=runtime)."
        )


async def ensure_entered(jobs: JobQueue) -> None:
    """For an app that gets no lifespan."""
    if not (control := queue_control_of(jobs)).is_hosted_on_this_loop():
        await control.start()


class ServedQueue:
    """One stay of a queue in a service. A stop may begin at any step, and from several places."""

    def __init__(self, queue: JobQueue, entered: list[JobQueue]) -> None:
        self._queue = queue
        self._control = queue_control_of(queue)
        self._entered = entered
        self._is_stopping = self._is_ours = False
        self._leaving: asyncio.Task[None] | None = None

    async def check(self) -> None:
        """Raise if the queue cannot be entered. This runs no job."""
        self.check_free()
        # Only entering shows that this host may write and take a lease. The loop runs this
        # callback before it could be handed any job.
        asyncio.get_running_loop().call_soon(self._control.stop_claiming)
        await self._control.start()
        await self._control.stop(0)

    def check_free(self) -> None:
        if self._control.is_hosted_on_this_loop() and self._queue not in self._entered:
            raise RuntimeError("The queue in jobs= has already been entered.")

    async def enter(self) -> None:
        # Two middlewares of one app may have the same queue.
        if not (self._is_stopping or self._queue in self._entered):
            self._is_ours = True
            await self._control.start()
            self._entered.append(self._queue)

    def stop_claiming(self) -> None:
        self._is_stopping = True
        if self._is_ours:
            self._control.stop_claiming()

    async def let_jobs_end(self, until: float) -> None:
        """Wait for each running job until its own deadline. One with none stops at `until`."""
        if self._is_ours:
            await self._control.let_jobs_end(until)

    async def leave(self) -> None:
        """Write the last outcomes. The runtime's drain has already given the jobs their time."""
        self.stop_claiming()
        if self._is_ours:
            self._leaving = self._leaving or asyncio.create_task(self._control.stop(0))
            await asyncio.shield(self._leaving)
