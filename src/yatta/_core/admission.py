"""Admission and backpressure: which calls are accepted, and how fast producers may make more."""

from __future__ import annotations

import sys
from collections import deque

from yatta._core import messages
from yatta._core.link import Future
from yatta._core.model import Pool, Route
from yatta._core.policy import PREFETCH_S
from yatta._errors import WorkPausedError

_WINDOW_S = 0.02  # of queued work that a producer may keep for each worker
_MAX_WINDOW_TASKS = 512  # for each worker, however quick they are
# Results may wait to be read for this many windows, so that one slow item idles no worker.
_MAX_UNREAD_WINDOWS = 4
_STOCK_BYTES = 1 << 20


class Admission:
    """Refuses a call, by raising, if work is paused, its pool is down or a queue is full."""

    def __init__(self, pools: list[Pool], max_queue: int, max_queue_bytes: float) -> None:
        self._pools = pools
        self._max_queue = min(max_queue, sys.maxsize)
        self._max_queue_bytes = max_queue_bytes
        # Even a full queue of calls of this size would take only half of `max_queue_bytes`.
        self.small_bytes = max_queue_bytes / max_queue / 2
        self.waiters: deque[Future] = deque()  # of producers, such as maps, that found no room
        self.set_paused(False)

    def set_paused(self, paused: bool) -> None:
        self.paused = paused
        # With fewer active tasks than this, neither a pause nor `max_queue` can refuse a call. So
        # most calls make one comparison, and never come here.
        self.check_from = 0 if paused else self._max_queue

    def check_not_paused(self) -> None:
        if self.paused:
            raise WorkPausedError("Work is paused. Calls are accepted again after resume_work().")

    def check_room(self, route: Route, size_bytes: int) -> None:
        """A subsystem with nothing waiting always has room, so no flood elsewhere shuts it out."""
        subsystem = route.subsystem
        if not subsystem.waiting:
            return
        if (
            subsystem.policy.max_queue is not None
            and subsystem.waiting >= subsystem.policy.max_queue
        ):
            what = f"{subsystem.waiting} tasks of {subsystem.name} are already waiting"
            raise messages.queue_full(route, what, "the subsystem's max_queue")
        self.check_queue_length(route, sum([pool.waiting for pool in self._pools]))
        if size_bytes + self._waiting_bytes() > self._max_queue_bytes:
            what = f"the waiting arguments would pass {self._max_queue_bytes / 2**20:g} MB"
            raise messages.queue_full(route, what, "max_queue_mb")

    def surely_fits(self, size_bytes: int) -> bool:
        """Any thread: whether a call is within the bound, whatever small ones precede it."""
        return size_bytes <= self.small_bytes and 2 * self._waiting_bytes() <= self._max_queue_bytes

    def _waiting_bytes(self) -> int:
        return sum([pool.waiting_bytes for pool in self._pools])

    def check_queue_length(self, route: Route | None, waiting: int) -> None:
        if waiting >= self._max_queue:
            what = f"{self._max_queue} tasks are already waiting"
            raise messages.queue_full(route, what, "max_queue")

    def wait_for_room(self, waiter: Future) -> None:
        self.waiters.append(waiter)

    def wake_producers(self) -> None:
        """Tasks may have left the queues, so those who wait for room should try again."""
        while self.waiters:
            if not (waiter := self.waiters.popleft()).done():
                waiter.set_result(None)


def is_stocked(route: Route) -> bool:
    """Whether enough tasks wait to give each of the pool's workers all that it may take next."""
    pool = route.subsystem.pool
    if route.batching is not None and pool.waiting < len(pool.slots) * route.batching.max_size:
        return False
    enough = len(pool.slots) * PREFETCH_S / route.cost_s
    return pool.waiting >= max(enough, len(pool.slots)) or pool.waiting_bytes > _STOCK_BYTES


class Window:
    """How many calls a producer with endless work, such as a `map`, may have in flight.

    It starts with one for each task that the pool can run at once. It grows as calls finish and
    turn out to be quick, so that workers never wait for the producer.
    """

    def __init__(self) -> None:
        self.route: Route | None = None  # known from the first call that is accepted
        self.finished = 0
        self.size = 1

    def resize(self) -> None:
        """Apply what is now known of the handler's speed. It is too costly to do for each call."""
        if (route := self.route) is not None:
            pool = route.subsystem.pool
            workers = len(pool.slots)
            running = min(workers * pool.concurrency, route.subsystem.policy.max_concurrency)
            if route.batching is not None:  # a full batch runs, and another waits
                running *= 2 * route.batching.max_size
            queued = min(int(_WINDOW_S / route.cost_s), _MAX_WINDOW_TASKS) * workers
            self.size = running + min(queued, self.finished)

    def is_full(self, in_flight: int, unread: int) -> bool:
        return in_flight >= self.size or unread >= self.size * _MAX_UNREAD_WINDOWS
