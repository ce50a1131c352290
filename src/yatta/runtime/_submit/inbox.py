"""Brings the calls of other threads to the runtime's loop.

A call stays here only until the loop's next turn, or until the runtime has started. It then waits
in the core's queue like any other.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from time import monotonic
from typing import Protocol

from yatta._core.core import Core
from yatta._core.task import FROM_SEND, Route, Task
from yatta._errors import RuntimeClosedError
from yatta._threads import CallbackThread
from yatta._wire import segments
from yatta._wire.values import pack_call
from yatta.runtime._submit.call import Args, Kwargs
from yatta.runtime._submit.futures import ThreadFuture
from yatta.runtime._submit.intake import Intake, explain_packing
from yatta.runtime._submit.router import Router


class Arrival(Protocol):
    def admit(self, now: float) -> None:
        """On the loop: give the call to the core, or else refuse it."""

    def refuse(self, error: BaseException) -> None: ...


class Inbox:
    """It takes no lock, since a finalizer may make a call on any thread and at any moment."""

    def __init__(
        self, core: Core, router: Router, intake: Intake, callbacks: CallbackThread
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.core = core
        self.router = router
        self.intake = intake
        self.callback_thread = callbacks
        self.arrivals: deque[Arrival] = deque()
        # An executor's calls. These are ordered sets, and `unsent` is what `max_queue` counts.
        self.unsettled: dict[InboxCall, None] = {}
        self.unsent: dict[InboxCall, None] = {}
        self._is_open = False
        self._closed_by: BaseException | None = None
        self._delivery_due = True  # the loop need not be woken: `open` will deliver
        self._loop_watch: AsyncGenerator[None] | None = None
        segments.late_picklers.add(self)

    # From any thread.

    def post(self, call: Arrival) -> None:
        self.arrivals.append(call)
        if self._closed_by is not None:
            self.close(self._closed_by)
        elif not self._delivery_due:
            try:
                self._delivery_due = True
                self.call_soon(self.deliver)
            except BaseException:  # after a Ctrl-C just here, nothing would ever wake the loop
                self.call_soon(self.deliver)
                raise

    def put(self, function: object, args: Args, kwargs: Kwargs, future: ThreadFuture) -> None:
        """Post a call that follows the rules of an `Executor`."""
        if self._closed_by is not None:
            raise self._closed_by
        self.core.admission.check_queue_length(None, len(self.unsent))
        call = InboxCall(self, function, args, kwargs, future)
        self.unsettled[call] = self.unsent[call] = None
        self.post(call)

    def call_soon(self, action: Callable[[], object]) -> None:
        try:
            self.loop.call_soon_threadsafe(action)
        except RuntimeError:
            self.close(_loop_ended())

    def keep_for_unpickled_calls(self, kept: object) -> None:
        for call in self.unsettled.copy():
            if (task := call.task) is None or task.payload is None:
                call.kept += (kept,)

    def cancel_waiting(self) -> None:
        for call in self.unsettled.copy():
            call.future.cancel()
        self.call_soon(self.withdraw_waiting)

    def close(self, error: BaseException) -> None:
        """Fail the calls that have not reached the core, and all later ones."""
        self._closed_by = self._closed_by or error
        with suppress(IndexError):
            while True:
                self.arrivals.popleft().refuse(self._closed_by)

    # On the loop.

    def open(self) -> None:
        self._is_open = True
        self.deliver()

    def deliver(self) -> None:
        if not self._is_open or self._closed_by is not None:
            return
        self._delivery_due = False  # first, so that a call that arrives from now on wakes the loop
        if self._loop_watch is None and self.arrivals:
            self._loop_watch = self._fail_calls_when_loop_ends()
            with suppress(StopIteration):
                self._loop_watch.asend(None).send(None)
        if len(self.arrivals) > 1:
            self.core.scheduler.dispatch_soon()  # so that these calls share one write
        now = monotonic()
        with suppress(IndexError):  # another thread has taken its call back
            for _ in range(len(self.arrivals)):
                self.arrivals.popleft().admit(now)

    def stop_watching_loop(self) -> None:
        if self._loop_watch is not None:
            with suppress(StopIteration):
                self._loop_watch.aclose().send(None)

    def post_when_room(self, call: Arrival) -> None:
        self.core.admission.waiters.append(room := self.loop.create_future())
        room.add_done_callback(lambda _: self.post(call))

    def withdraw_waiting(self) -> None:
        self.deliver()
        for call in self.unsettled.copy():
            if (task := call.task) is not None and not task.started:
                call.withdraw()
                self.core.cancel(task, monotonic())

    async def _fail_calls_when_loop_ends(self) -> AsyncGenerator[None]:
        """If the loop ended with no `shutdown`, other threads would wait for their calls for ever.

        This is a generator because `asyncio.run` closes those as it ends.
        """
        try:
            yield
        finally:
            self.close(_loop_ended())
            self.core.admission.wake_producers()
            for subsystem in (each for pool in self.core.pools for each in pool.subsystems):
                for task in subsystem.tasks():
                    if isinstance(task.future, ThreadFuture):
                        task.future.set_exception(_loop_ended())


def _loop_ended() -> RuntimeClosedError:
    return RuntimeClosedError("The event loop that started the runtime has ended.")


class InboxCall:
    """The core's `Future` for an executor's call, which cannot be cancelled once it is sent."""

    __slots__ = (
        "_running", "_withdrawn", "args", "function", "future", "inbox", "kept", "kwargs", "task",
    )  # fmt: skip

    def __init__(
        self, inbox: Inbox, function: object, args: Args, kwargs: Kwargs, future: ThreadFuture
    ) -> None:
        self.function = function
        self.args = args
        self.kwargs = kwargs
        self.kept: tuple[object, ...] = ()  # what its arguments need until they are pickled
        self.future = future
        self.task: LazyTask | None = None
        self.inbox = inbox
        self._running = False
        self._withdrawn = False

    def admit(self, now: float) -> None:
        try:
            route, self.args = self.inbox.router.find(self.function, self.args)
            self.task = LazyTask(route, self)
            self.inbox.core.scheduler.accept(self.task, now, is_counted=True)
        except Exception as error:
            self.refuse(error)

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
        args, kwargs, limit = self.args, self.kwargs, self.inbox.intake.max_payload_bytes
        try:
            if self.kept:
                with segments.honouring(self.kept):
                    task.payload = pack_call(args, kwargs, limit)
            else:
                task.payload = pack_call(args, kwargs, limit)
        except BaseException as error:  # even `SystemExit` must not unwind the core
            raise explain_packing(task.route, args, kwargs, error, limit) from error
        self.args, self.kwargs, self.kept = (), {}, ()

    def withdraw(self) -> None:
        """End a call that has not begun, even if it was once prefetched and marked running."""
        self.set_exception(CancelledError())
        self._withdrawn = True

    def done(self) -> bool:
        return self._withdrawn

    def set_result(self, result: object) -> None:
        self._forget()
        self.future.set_result(result)

    def set_exception(self, error: BaseException) -> None:
        if self.mark_running():
            self._forget()
            self.future.set_exception(error)

    refuse = set_exception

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
