"""Brings the calls of other threads to the runtime's loop.

A call stays here only until the loop's next turn, or until the runtime has started. It then waits
in the core's queue like any other.
"""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from time import monotonic
from typing import Any

from yatta._core.core import Core
from yatta._core.task import FROM_SEND, Route, Task
from yatta._wire.values import pack_call
from yatta.runtime._submit.call import Args, Kwargs
from yatta.runtime._submit.intake import explain_packing
from yatta.runtime._submit.router import Router

_log = logging.getLogger("yatta")


class Inbox:
    """It takes no lock, since a finalizer may make a call on any thread and at any moment."""

    def __init__(self, core: Core, router: Router, max_payload_bytes: int) -> None:
        self.loop = asyncio.get_running_loop()
        self.max_payload_bytes = max_payload_bytes
        # These two are ordered sets. `unsent` is what `max_queue` counts.
        self.unsettled: dict[InboxCall, None] = {}
        self.unsent: dict[InboxCall, None] = {}
        self._core = core
        self._router = router
        self._arrivals: deque[InboxCall] = deque()
        self._is_open = False
        self._closed_by: BaseException | None = None
        self._delivery_due = True  # the loop need not be woken: `open` will deliver

    def put(self, function: object, args: Args, kwargs: Kwargs, future: Future[Any]) -> None:
        """From any thread."""
        if self._closed_by is not None:
            raise self._closed_by
        self._core.admission.check_queue_length(None, len(self.unsent))
        call = InboxCall(self, function, args, kwargs, future)
        self.unsettled[call] = self.unsent[call] = None
        self._arrivals.append(call)
        if self._closed_by is not None:
            self.close(self._closed_by)  # it closed just now, and may have missed this call
        elif not self._delivery_due:
            self._delivery_due = True
            with suppress(RuntimeError):  # the loop has closed, so `close` has failed the call
                self.loop.call_soon_threadsafe(self.deliver)

    def cancel_waiting(self) -> None:
        """From any thread."""
        for call in self.unsettled.copy():
            call.future.cancel()
        with suppress(RuntimeError):  # the loop has closed, so nothing is waiting
            self.loop.call_soon_threadsafe(self._withdraw_waiting)

    def open(self) -> None:
        self._is_open = True
        self.deliver()

    def close(self, error: BaseException) -> None:
        """From any thread: fail the calls that have not reached the core, and all later ones."""
        self._closed_by = self._closed_by or error
        with suppress(IndexError):
            while True:
                self._arrivals.popleft().set_exception(self._closed_by)

    def deliver(self) -> None:
        if not self._is_open or self._closed_by is not None:
            return
        self._delivery_due = False  # first, so that a call that arrives from now on wakes the loop
        self._core.scheduler.dispatch_soon()  # so that these calls share one write
        now = monotonic()
        for _ in range(len(self._arrivals)):
            call = self._arrivals.popleft()
            try:
                route, call.args = self._router.find(call.function, call.args)
                call.task = LazyTask(route, call)
                self._core.scheduler.accept(call.task, now, is_counted=True)
            except Exception as error:
                call.set_exception(error)

    def _withdraw_waiting(self) -> None:
        self.deliver()
        for call in self.unsettled.copy():
            if (task := call.task) is not None and not task.started:
                call.withdraw()
                self._core.cancel(task, monotonic())


class InboxCall:
    """The core's `Future` for a call that has a `concurrent.futures.Future`."""

    __slots__ = ("_running", "_withdrawn", "args", "function", "future", "inbox", "kwargs", "task")

    def __init__(
        self, inbox: Inbox, function: object, args: Args, kwargs: Kwargs, future: Future[Any]
    ) -> None:
        self.function = function
        self.args = args
        self.kwargs = kwargs
        self.future = future
        self.task: LazyTask | None = None
        self.inbox = inbox
        self._running = False
        self._withdrawn = False

    def mark_running(self) -> bool:
        """Put the future beyond `cancel()`. False means that it has been cancelled already."""
        if not (self._running or self._withdrawn):
            del self.inbox.unsent[self]
            self._running = self.future.set_running_or_notify_cancel()
            if not self._running:
                self._withdrawn = True
                self._forget()
        return self._running

    def pack(self, task: Task) -> None:
        args, kwargs, limit = self.args, self.kwargs, self.inbox.max_payload_bytes
        try:
            task.payload = pack_call(args, kwargs, limit)
        except BaseException as error:  # even `SystemExit` must not unwind the core
            raise explain_packing(task.route, args, kwargs, error, limit) from error
        self.args, self.kwargs = (), {}

    def withdraw(self) -> None:
        """End a call that has not begun, even if it was once prefetched and marked running."""
        self.set_exception(CancelledError())
        self._withdrawn = True

    def done(self) -> bool:
        return self._withdrawn

    def set_result(self, result: object) -> None:
        self._end(self.future.set_result, result)

    def set_exception(self, error: BaseException) -> None:
        if self.mark_running():
            self._end(self.future.set_exception, error)

    def _end(self, setter: Callable[[Any], None], outcome: object) -> None:
        self._forget()
        try:
            setter(outcome)
        except BaseException:  # the future lets `SystemExit` through, which would unwind the core
            _log.exception("A done callback of %r failed.", self.future)

    def _forget(self) -> None:
        self.inbox.unsettled.pop(self, None)
        self.task = None


class LazyTask(Task):
    """Its arguments are pickled only as it is sent, so a long queue of them takes little memory."""

    __slots__ = ("_is_packing",)

    def __init__(self, route: Route, call: InboxCall) -> None:
        policy = route.subsystem.policy
        super().__init__(route, None, call, policy.timeout_ms, policy.retries)
        self.timing = FROM_SEND
        self.size_bytes = 0
        self._is_packing = False

    def prepare(self) -> bool:
        call = self.future
        assert isinstance(call, InboxCall)
        if not call.mark_running():
            return False
        if self.payload is None:
            call.pack(self)
        if self.timeout_ms:
            # Pickling this task and the others of its batch may be slow, and is not its fault.
            self._is_packing = True
            call.inbox.loop.call_soon(self._restart_deadline)
        return True

    def extend_deadline(self, now: float) -> float | None:
        if self._is_packing:
            self._restart_deadline()
        return super().extend_deadline(now)

    def _restart_deadline(self) -> None:
        self._is_packing = False
        if self.deadline is not None:
            self.deadline = monotonic() + self.timeout_ms / 1000
