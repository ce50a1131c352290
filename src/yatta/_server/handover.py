"""Keeps a member alive for its running jobs, after a rolling restart has replaced it.

The member stops in the usual order: requests, the app's shutdown, and then the runtime's drain.
Only the last step, which ends the workers, waits for the jobs. So the old app's background work
does not go on beside its successor's.
"""

from __future__ import annotations

import asyncio
import logging
import os
from collections import Counter
from collections.abc import Callable
from time import monotonic

from yatta._admin.text import duration, listing
from yatta._server.config import APP_SHUTDOWN_S, HEARTBEAT_S
from yatta._server.logs import log_event
from yatta.asgi._service import Service, active_handlers
from yatta.runtime._control import job_runner_of


class Handover:
    """Use it on the event loop. Each `until` is a time on the monotonic clock."""

    def __init__(self, service: Service, send_heartbeat: Callable[[], None]) -> None:
        self._service = service
        self._send_heartbeat = send_heartbeat
        self._limit: asyncio.TimerHandle | None = None

    def begin(self, until: float) -> None:
        """Give each running job until its own deadline. The drain of all else ends at `until`."""
        if self._service.queues:
            self._service.finishing_jobs = asyncio.create_task(self._let_jobs_end(until))

    def limit(self, until: float) -> None:
        """Stop waiting for the jobs at `until`. Only the first limit counts."""
        finishing = self._service.finishing_jobs
        if finishing is None or finishing.done() or self._limit is not None:
            return
        left_s = max(until - monotonic(), 0)
        self._limit = asyncio.get_running_loop().call_later(left_s, finishing.cancel)
        message = (
            f"Member {os.getpid()} must now exit, after a further restart or a stop. "
            f"Its jobs have {duration(left_s * 1000)} left."
        )
        log_event("jobs_limited", message, member=os.getpid())

    async def _let_jobs_end(self, until: float) -> None:
        heartbeats = asyncio.create_task(self._send_heartbeats())
        # The app's shutdown may still make calls for this long after the drain.
        overtime = asyncio.get_running_loop().call_later(
            until + APP_SHUTDOWN_S - monotonic(), self._keep_only_jobs
        )
        try:
            await asyncio.gather(*(q.let_jobs_end(until) for q in self._service.served_queues))
        finally:
            heartbeats.cancel()
            overtime.cancel()
            self._send_heartbeat()  # so that the rest of the stop gets its full time

    async def _send_heartbeats(self) -> None:
        """The supervisor kills a member whose heartbeats stop, as they do if its loop blocks."""
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            self._send_heartbeat()

    def _keep_only_jobs(self) -> None:
        """But for its jobs, the member would exit now. End its calls, and say why it stays."""
        calls = Counter[str]()
        for runtime in self._service.runtimes:
            calls.update(job_runner_of(runtime).keep_only_jobs())
        if calls:
            message = f"The drain timed out with {calls.total()} task(s) still in flight."
            message += self._service.note_cut_short(calls)
            log_event("drain_timeout", message, level=logging.WARNING)
        if self._limit is None:
            running = listing(active_handlers(self._service.runtimes))
            message = (
                f"Member {os.getpid()} has been replaced, and stays until its jobs end or reach "
                f"their deadlines. Still running: {running}."
            )
            log_event("finishing_jobs", message, member=os.getpid())
