"""Brings the calls of other threads to the runtime's loop.

A call stays here only until the loop's next turn, or until the runtime has started. It then waits
in the core's queue like any other.
"""

from __future__ import annotations

import asyncio
import threading
from collections import deque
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


class Inbox:
    def __init__(self, core: Core, router: Router, max_payload_bytes: int) -> None:
        self.loop = asyncio.get_running_loop()
        self.max_payload_bytes = max_payload_bytes
        self.unsettled: set[InboxCall] = set()
        self._core = core
        self._router = router
        self._arrivals: deque[InboxCall] = deque()
        # Held while a call moves from `_arrivals` to the core, so that `max_queue` counts it
        # exactly once. It is reentrant because a finalizer or a signal handler may make a call.
        self._lock = threading.RLock()
        self._is_open = False
        self._closed_by: BaseException | None = None
        self._delivery_due = True  # the loop need not be woken: `open` will deliver

    def put(self, function: object, args: Args, kwargs: Kwargs, future: Future[Any]) -> None:
        """From any thread."""
        call = InboxCall(self, function, args, kwargs, future)
        with self._lock:
            if self._closed_by is not None:
                raise self._closed_by
            self._core.admission.check_room(None, incoming=len(self._arrivals))
            self._arrivals.append(call)
            self.unsettled.add(call)
            if not self._delivery_due:
                self._delivery_due = True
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
        """Fail the calls that have not reached the core, and all that come later."""
        with self._lock:
            self._closed_by = self._closed_by or error
            while self._arrivals:
                self._arrivals.popleft().set_exception(self._closed_by)

    def deliver(self) -> None:
        if not (self._is_open and self._arrivals):
            return
        # Nothing is sent while the lock is held, because sending pickles, which can be slow.
        self._core.scheduler.dispatch_soon()
        with self._lock:
            self._delivery_due = False
            now = monotonic()
            while self._arrivals:
                call = self._arrivals.popleft()
                try:
                    route, call.args = self._router.find(call.function, call.args)
                    call.task = LazyTask(route, call)
                    self._core.scheduler.accept(call.task, now, has_room=True)
                except Exception as error:
                    call.set_exception(error)

    def _withdraw_waiting(self) -> None:
        self.deliver()
        for call in self.unsettled.copy():
            if (task := call.task) is not None and not task.started:
                call.withdraw()
                self._core.cancel(task, monotonic())


class InboxCall:
    """The core's `Future` for a call that has a `concurrent.futures.Future`.

    Outcomes are passed on in a later turn of the loop, because that runs the user's done callbacks.
    """

    __slots__ = ("_inbox", "_running", "_withdrawn", "args", "function", "future", "kwargs", "task")

    def __init__(
        self, inbox: Inbox, function: object, args: Args, kwargs: Kwargs, future: Future[Any]
    ) -> None:
        self.function = function
        self.args = args
        self.kwargs = kwargs
        self.future = future
        self.task: LazyTask | None = None
        self._inbox = inbox
        self._running = False
        self._withdrawn = False

    def mark_running(self) -> bool:
        """Put the future beyond `cancel()`. False means that it has been cancelled already."""
        if not (self._running or self._withdrawn):
            self._running = self.future.set_running_or_notify_cancel()
            if not self._running:
                self._withdrawn = True
                self._forget()
        return self._running

    def pack(self, task: Task) -> None:
        args, kwargs, limit = self.args, self.kwargs, self._inbox.max_payload_bytes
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
        self._forget()
        self._inbox.loop.call_soon(self.future.set_result, result)

    def set_exception(self, error: BaseException) -> None:
        if self.mark_running():
            self._forget()
            self._inbox.loop.call_soon(self.future.set_exception, error)

    def _forget(self) -> None:
        self._inbox.unsettled.discard(self)
        self.task = None


class LazyTask(Task):
    """Its arguments are pickled only as it is sent, so a long queue of them takes little memory."""

    __slots__ = ()

    def __init__(self, route: Route, call: InboxCall) -> None:
        policy = route.subsystem.policy
        super().__init__(route, None, call, policy.timeout_ms, policy.retries)
        self.timing = FROM_SEND

    def prepare(self) -> bool:
        call = self.future
        assert isinstance(call, InboxCall)
        if not call.mark_running():
            return False
        if self.payload is None:
            call.pack(self)
        return True
