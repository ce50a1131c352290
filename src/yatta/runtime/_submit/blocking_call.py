"""A call through `runtime.blocking`: pickled on its caller's thread, and admitted on the loop."""

from __future__ import annotations

from asyncio import _get_running_loop
from concurrent.futures._base import CANCELLED_AND_NOTIFIED, FINISHED
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any

from yatta._core.task import IN_SERIES, Task
from yatta._errors import QueueFullError
from yatta._threads import CallbackThread
from yatta.runtime._submit.call import Args, Kwargs, Options
from yatta.runtime._submit.futures import ThreadFuture
from yatta.runtime._submit.inbox import Inbox
from yatta.runtime._submit.intake import PackedCall

_MAX_PENDING_REPORTS = 1024  # behind a slow `on_progress`


class BlockingCall(ThreadFuture):
    """It never counts as running, so it can be cancelled until it ends, and that stops its work."""

    __slots__ = ("admitted", "inbox", "options", "packed", "task")

    admitted: ThreadFuture | None  # if its caller is waiting to hear whether it is refused
    inbox: Inbox
    options: Options
    packed: PackedCall | None  # until it is admitted
    task: Task | None  # from then on

    @classmethod
    def pack(
        cls, inbox: Inbox, function: object, args: Args, kwargs: Kwargs, options: Options
    ) -> BlockingCall:
        call = cls(inbox.callback_thread)
        call.inbox, call.options, call.admitted, call.task = inbox, options, None, None
        call.packed = inbox.intake.pack(function, args, kwargs, options)
        return call

    def admit(self, now: float) -> None:
        """On the loop."""
        if self.packed is not None and not self.done():
            try:
                self.inbox.intake.admit(self, self.packed, self.options, now)
            except Exception as error:
                if isinstance(error, QueueFullError) and self.options.timing is IN_SERIES:
                    self.inbox.post_when_room(self)
                else:
                    self.refuse(error)
                return
        self.packed = None
        if self.admitted is not None:
            self.admitted.set_result(None)

    def refuse(self, error: BaseException) -> None:
        self.packed = None
        self.set_exception(error)
        if self.admitted is not None:
            self.admitted.set_exception(error)

    def cancel(self) -> bool:
        with self._condition:
            if self.done():
                return self._state is not FINISHED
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

    def _stop_work(self) -> None:
        if self.task is not None:
            self.inbox.core.cancel(self.task, monotonic())


class ReportingCall(BlockingCall):
    """Has an `on_progress`, which runs on a thread of its own. The result follows the last report.

    An error does not wait for them, so that a slow callback cannot put off a deadline.
    """

    __slots__ = ("_reports",)
    _reports: CallbackThread

    @classmethod
    def pack(
        cls, inbox: Inbox, function: object, args: Args, kwargs: Kwargs, options: Options
    ) -> BlockingCall:
        reports, context, on_progress = CallbackThread(), copy_context(), options.on_progress
        assert on_progress is not None

        def report(*numbers: object) -> None:
            reports.put(partial(context.run, on_progress, *numbers), _MAX_PENDING_REPORTS)

        call = super().pack(inbox, function, args, kwargs, replace(options, on_progress=report))
        assert isinstance(call, ReportingCall)
        call._reports = reports
        call.watch(lambda _: reports.close())
        return call

    def set_result(self, result: Any) -> None:
        if self._reports.is_running:
            feeders = self._callback_thread.feeders
            feeders.add(self._reports)
            self._reports.put(partial(super().set_result, result))
            self._reports.put(partial(feeders.discard, self._reports))
        else:
            super().set_result(result)
