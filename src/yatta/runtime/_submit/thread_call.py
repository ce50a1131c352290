"""The calls that other threads make: through `runtime.blocking`, or through an `Executor`."""

from __future__ import annotations

from asyncio import _get_running_loop
from collections.abc import Callable
from concurrent.futures import CancelledError
from concurrent.futures._base import CANCELLED_AND_NOTIFIED, PENDING
from contextvars import copy_context
from functools import partial
from typing import Any

from yatta._clock import monotonic
from yatta._core.admission import is_stocked
from yatta._core.model import Route, Task
from yatta._core.policy import FROM_SEND, IN_SERIES
from yatta._errors import QueueFullError
from yatta._threads import CallbackThread, LightFuture
from yatta._wire import segments
from yatta._wire.values import Payload, pack_call
from yatta.runtime._submit.call import Args, Kwargs
from yatta.runtime._submit.futures import ThreadFuture
from yatta.runtime._submit.inbox import Inbox
from yatta.runtime._submit.intake import Captured
from yatta.runtime._submit.options import Options
from yatta.runtime._submit.packing import PackingFailure
from yatta.runtime._submit.router import must_be_carried

_MAX_PENDING_REPORTS = 1024  # behind a slow `on_progress`
_NO_KWARGS: Kwargs = {}
_EXECUTOR_OPTIONS = Options(timing=FROM_SEND, is_counted=True)


class BlockingCall(ThreadFuture):
    """It can be cancelled unless it is marked as running, and that stops its work."""

    def __init__(
        self, inbox: Inbox, function: object, args: Args, kwargs: Kwargs, options: Options
    ) -> None:
        """On the caller's thread."""
        self._state = PENDING
        self.inbox = inbox
        self._callback_thread = self.inbox.callback_thread
        self.task: Task | None = None  # once it has been admitted
        self._admitted: LightFuture[None] | None = None  # if its caller waits to hear of a refusal
        # The arguments for `Intake.admit`, until then.
        self._function, self._args, self._kwargs, self._options = function, args, kwargs, options
        self._captured: Captured | None = None
        self._payload: Payload | PackingFailure = None
        self._is_carried: bool | None = None

    def pack(self) -> Route | None:
        """Pack it on this thread. Returns its route, if that is known and nothing has failed.

        A failure is kept for `admit`, which can name the handler.
        """
        intake, function, args, kwargs = self.inbox.intake, self._function, self._args, self._kwargs
        self._args, self._kwargs = (), _NO_KWARGS
        route = intake.known_route(function)
        self._is_carried = route is None and must_be_carried(function)
        if self._is_carried:
            route, args = intake.router.find_carried(function), (function, *args)
        try:
            self._captured = intake.capture(self._options)
            self._payload = pack_call(args, kwargs, intake.max_payload_bytes)
        except Exception as error:
            self._payload = PackingFailure(args, kwargs, error)
            return None
        return route

    def post(self, route: Route | None) -> None:
        """Wait for the loop, unless the call's route is given and it cannot be refused."""
        inbox = self.inbox
        if route is not None and not inbox.intake.may_refuse(
            route, self._options, self._payload, len(inbox.arrivals)
        ):
            inbox.post(self)
            return
        self._admitted = LightFuture()
        try:
            inbox.post(self)
            self._admitted.result()
        except BaseException:
            self.cancel()
            raise

    def must_wait(self) -> bool:
        return False

    def admit(self) -> None:
        """On the loop."""
        self._admit()

    def refuse(self, error: BaseException) -> None:
        self._forget_request()
        self.set_exception(error)
        if self._admitted is not None:
            self._admitted.set_exception(error)

    def cancel(self) -> bool:
        with self._condition:
            if self._state is not PENDING:
                return self._state is CANCELLED_AND_NOTIFIED
            self._state = CANCELLED_AND_NOTIFIED
            self.inbox.call_soon(self._stop_work)
            for waiter in self._waiters:
                waiter.add_cancelled(self)
            self._condition.notify_all()
        invoke_callbacks = self._invoke_callbacks  # type: ignore[attr-defined]
        if self._done_callbacks and _get_running_loop() is self.inbox.loop:
            self._callback_thread.put(invoke_callbacks)
        else:
            invoke_callbacks()
        return True

    def _admit(self) -> None:
        if self._state is PENDING:
            try:
                self.task = self.inbox.intake.admit(
                    self, self._function, self._args, self._kwargs, self._options,
                    self._captured, self._payload, self._is_carried,
                )  # fmt: skip
            except Exception as error:
                if isinstance(error, QueueFullError) and self._options.timing is IN_SERIES:
                    self.inbox.post_when_room(self)
                else:
                    self.refuse(error)
                return
        self._forget_request()
        if self._admitted is not None:
            self._admitted.set_result(None)

    def _forget_request(self) -> None:
        self._function = self._captured = self._payload = None
        self._args, self._kwargs = (), _NO_KWARGS

    def _stop_work(self) -> None:
        if self.task is not None:
            self.inbox.core.cancel(self.task, monotonic())


class ReportingCall(BlockingCall):
    """Has an `on_progress`, which runs on a thread of its own. The result follows the last report.

    An error does not wait for them, so that a slow callback cannot put off a deadline.
    """

    __slots__ = ("_reports",)

    def __init__(
        self, inbox: Inbox, function: object, args: Args, kwargs: Kwargs, options: Options
    ) -> None:
        self._reports = reports = CallbackThread()
        context, on_progress = copy_context(), options.on_progress
        assert on_progress is not None

        def report(*numbers: object) -> None:
            reports.put(partial(context.run, on_progress, *numbers), _MAX_PENDING_REPORTS)

        super().__init__(inbox, function, args, kwargs, options.replace(on_progress=report))
        self.watch(lambda _: reports.close())

    def set_result(self, result: Any) -> None:
        if self._reports.is_running:
            feeders = self._callback_thread.feeders
            feeders.add(self._reports)
            self._reports.put(partial(super().set_result, result))
            self._reports.put(partial(feeders.discard, self._reports))
        else:
            super().set_result(result)


class ExecutorCall(BlockingCall):
    """Has the standard library's rules: it runs, and cannot be cancelled, once it has been sent.

    It is pickled on the loop, and only when few wait ahead of it, so a long queue stays small.
    """

    def __init__(self, calls: ExecutorCalls, function: object, args: Args, kwargs: Kwargs) -> None:
        self._calls = calls
        self.kept: tuple[object, ...] = ()  # what its arguments need until they are pickled
        BlockingCall.__init__(self, self._calls.inbox, function, args, kwargs, _EXECUTOR_OPTIONS)
        self._captured = self.inbox.intake.capture(self._options)

    def must_wait(self) -> bool:
        route = self._calls.last_route
        return route is not None and self._state is PENDING and is_stocked(route)

    def admit(self) -> None:
        if self.kept:
            with segments.honouring(self.kept):
                self._admit()
        else:
            self._admit()
        self.kept = ()
        if self.task is not None:
            self._calls.last_route = self.task.route

    def may_begin(self) -> bool:
        self._calls.unsent.pop(self, None)
        return self.mark_as_running()

    def cancel(self) -> bool:
        if is_cancelled := BlockingCall.cancel(self):
            self._calls.unsent.pop(self, None)
        return is_cancelled

    def set_exception(self, exception: BaseException | None) -> None:
        self._calls.unsent.pop(self, None)
        self._finish(None, None if exception is None else self._calls.translate(exception))


class ExecutorCalls:
    """The calls of one executor. Any thread may use it, except for `withdraw_waiting`."""

    def __init__(self, inbox: Inbox, translate: Callable[[BaseException], BaseException]) -> None:
        self.inbox = inbox
        self.translate = translate  # into an error that the standard pool would raise
        self.unsent: dict[ExecutorCall, None] = {}  # an ordered set, which `max_queue` bounds
        self.last_route: Route | None = None
        segments.late_picklers.add(self)

    def submit(self, function: object, args: Args, kwargs: Kwargs) -> ExecutorCall:
        if (error := self.inbox.life.error) is not None:
            raise error
        self.inbox.core.admission.check_queue_length(None, len(self.unsent))
        call = ExecutorCall(self, function, args, kwargs)
        self.unsent[call] = None
        self.inbox.post(call)
        return call

    def keep_for_unpickled_calls(self, kept: object) -> None:
        for call in self.unsent.copy():
            if call.task is None:
                call.kept += (kept,)

    def cancel_waiting(self) -> None:
        for call in self.unsent.copy():
            call.cancel()
        self.inbox.call_soon(self.withdraw_waiting)

    def withdraw_waiting(self) -> None:
        """End the calls that have not begun, even if they were prefetched and marked as running."""
        self.inbox.deliver()
        for task in self.inbox.core.tasks():
            if not task.started and task.future is not None:
                task.future.set_exception(CancelledError())
                self.inbox.core.cancel(task, monotonic())
