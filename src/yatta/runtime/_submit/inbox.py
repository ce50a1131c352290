"""Brings the calls of other threads to the runtime's loop.

A call stays here until the loop's next turn, or until the runtime has started. An executor's stays
until it is nearly its turn. It then waits in the core's queue like any other.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from typing import Protocol

from yatta._core.core import Core
from yatta._errors import RuntimeClosedError
from yatta._threads import CallbackThread
from yatta.runtime._submit.futures import ThreadFuture
from yatta.runtime._submit.intake import Intake
from yatta.runtime._submit.life import BROKE, RUNNING, Life


class Arrival(Protocol):
    def must_wait(self) -> bool: ...

    def admit(self) -> None:
        """On the loop: give the call to the core, or else refuse it."""

    def refuse(self, error: BaseException) -> None: ...


class Inbox:
    """It takes no lock, since a finalizer may make a call on any thread and at any moment."""

    def __init__(self, core: Core, intake: Intake, life: Life, callbacks: CallbackThread) -> None:
        self.loop = asyncio.get_running_loop()
        self.core = core
        self.life = life
        self.intake = intake
        self.callback_thread = callbacks
        self.arrivals: deque[Arrival] = deque()
        self._delivery_due = True  # the loop need not be woken: the start will deliver
        self._loop_watch: AsyncGenerator[None] | None = None

    # From any thread.

    def post(self, call: Arrival) -> None:
        self.arrivals.append(call)
        if self.life.error is not None:
            self.refuse_arrivals()
        elif not self._delivery_due:
            try:
                self._delivery_due = True
                self.call_soon(self.deliver)
            except BaseException:  # after a Ctrl-C just here, nothing would ever wake the loop
                self.call_soon(self.deliver)
                raise

    def call_soon(self, action: Callable[[], object]) -> None:
        try:
            self.loop.call_soon_threadsafe(action)
        except RuntimeError:
            self._note_loop_ended()

    def refuse_arrivals(self) -> None:
        """Once the runtime takes no more calls, fail those that have not reached the core."""
        assert self.life.error is not None
        with suppress(IndexError):
            while True:
                self.arrivals.popleft().refuse(self.life.error)

    def _note_loop_ended(self) -> None:
        self.life.move(BROKE, _loop_ended())
        self.refuse_arrivals()

    # On the loop.

    def deliver(self) -> None:
        if self.life.state is not RUNNING:
            return
        self._delivery_due = False  # first, so that a call that arrives from now on wakes the loop
        if self._loop_watch is None and self.arrivals:
            self._loop_watch = self._fail_calls_when_loop_ends()
            with suppress(StopIteration):
                self._loop_watch.asend(None).send(None)
        if len(self.arrivals) > 1:
            self.core.scheduler.dispatch_soon()  # so that these calls share one write
        with suppress(IndexError):  # another thread has taken its call back
            for _ in range(len(self.arrivals)):
                if self.arrivals[0].must_wait():
                    self._delivery_due = True
                    self._when_room(self.deliver)
                    return
                self.arrivals.popleft().admit()

    def stop_watching_loop(self) -> None:
        if self._loop_watch is not None:
            with suppress(StopIteration):
                self._loop_watch.aclose().send(None)

    def post_when_room(self, call: Arrival) -> None:
        self._when_room(lambda: self.post(call))

    def _when_room(self, action: Callable[[], None]) -> None:
        self.core.admission.wait_for_room(room := self.loop.create_future())
        room.add_done_callback(lambda _: action())

    async def _fail_calls_when_loop_ends(self) -> AsyncGenerator[None]:
        """If the loop ended with no `shutdown`, other threads would wait for their calls for ever.

        This is a generator because `asyncio.run` closes those as it ends.
        """
        try:
            yield
        finally:
            self._note_loop_ended()
            self.core.admission.wake_producers()
            for task in self.core.tasks():
                if isinstance(task.future, ThreadFuture):
                    task.future.set_exception(_loop_ended())


def _loop_ended() -> RuntimeClosedError:
    return RuntimeClosedError("The event loop that started the runtime has ended.")
