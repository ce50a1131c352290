"""The one-task worker: runs each task on its main thread, where a signal can interrupt it."""

from __future__ import annotations

import _thread
import asyncio
import os
import select
import signal
import time
from collections import deque
from collections.abc import AsyncIterable, Coroutine
from contextlib import suppress
from contextvars import Context
from functools import cached_property, partial
from time import monotonic
from types import CoroutineType, FrameType
from typing import Any

import uvloop

from yatta._errors import TaskInterrupted
from yatta._polling import BACK_TO_BACK_S, BusyPoll
from yatta._wire import frames
from yatta._wire.frames import RESULT, RESULTS, Frame
from yatta._wire.handlers import Function
from yatta._wire.journal import MAX_RESULT_BYTES
from yatta._wire.json_values import load_job_arguments, result_to_json
from yatta._wire.specs import Extras, Request, Target, WorkerSpec
from yatta._wire.values import SCALARS
from yatta._worker import hooks, imports
from yatta._worker.base import RETRY_INTERRUPT_S, BaseWorker
from yatta._worker.batches import run_batch
from yatta._worker.calls import called_from_handler, in_handler, invoke, restore_context
from yatta._worker.channel import Channel
from yatta._worker.child_processes import MIN_SPAWN_S, ChildProcesses
from yatta._worker.chunks import run_chunk
from yatta._worker.replies import ResultBuffer
from yatta._worker.scheduling_policy import SchedulingPolicy
from yatta._worker.stacks import of_task, of_thread
from yatta._worker.streams import StreamWriter

_NO_KWARGS: dict[str, Any] = {}


class SerialWorker(BaseWorker):
    """Handles frames in order, and runs one task at a time.

    It has an event loop only for `async def` handlers and hooks, and the loop runs only while one
    of those does.
    """

    def __init__(self, spec: WorkerSpec, channel: Channel) -> None:
        super().__init__(spec, channel)
        self._control_file = channel.control_file.fileno()
        self._results = ResultBuffer(channel)
        self._busy_poll = BusyPoll(channel.requests.fileno())
        self._is_back_to_back = False  # whether the last request came right after the last reply
        self._children = ChildProcesses()
        self._scheduling_policy = SchedulingPolicy()
        self._mounts.on_mounted = self._children.checkpoint_after_mount
        self.task_context.deliver_interrupt = self._deliver_interrupt
        self._current_id = 0  # the task that is running, or 0 between tasks
        self._stop_requested_id = 0  # the last task that the host asked to stop
        self._cleaning_up_id = 0  # the last task that is cleaning up, and must not be interrupted
        self._interrupted_at = ""  # the stack of the last task that was asked to stop, at the time
        self._coroutine: asyncio.Task[Any] | None = None
        self._writer: StreamWriter | None = None
        # Frames that are not yet handled. A stream that looks for CREDIT leaves the others here.
        self._inbox: deque[Frame] = deque()

    def serve(self) -> None:
        try:
            self._handle_frames()
            _run_without_loop(self._mounts.tear_down_all())
        finally:
            self._children.close()
            if "_loop" in vars(self):  # the loop is only made on first use
                self._loop.close()

    def _handle_frames(self) -> None:
        channel, inbox = self._channel, self._inbox
        while True:
            if not inbox:
                self._await_frames()
            # The middle fields are named for what they hold in a RUN frame.
            kind, buffer_count, skew_s, _, body = inbox.popleft()
            if kind == frames.RUN:
                self._run_tasks(channel.load_requests(body, buffer_count), skew_s)
            elif kind == frames.PING:
                channel.send(frames.PONG)
            elif kind == frames.MOUNT:
                _run_without_loop(self._mounts.mount(body))
            elif kind == frames.UNMOUNT:
                _run_without_loop(self._mounts.unmount(body))
            elif kind == frames.STOP:
                return
            else:
                self._update(kind, buffer_count, body)

    def _await_frames(self) -> None:
        idle_since = monotonic()
        if self._is_back_to_back:
            self._busy_poll.wait(idle_since)
        while not self._inbox:
            self._inbox += self._channel.receive()
        self._is_back_to_back = monotonic() - idle_since < BACK_TO_BACK_S

    def _run_tasks(self, requests: list[Request], skew_s: float) -> None:
        """Run the tasks of one frame, and reply to each. This is the per-task path."""
        claim, send = self._channel.claim, self._channel.send
        codec, task_context, variables = self._codec, self.task_context, self.variables
        results, max_scalar_bytes = self._results, codec.max_scalar_bytes
        can_wait = len(requests) > 1 and results.has_journal  # for the next result to join it
        run: Any = Context.run
        if hooks.installed is not None:
            run = partial(hooks.installed.around_call, run)
        loaded: Target | None = None  # the one that `function` is for
        function: Function
        args: Any
        body: Any
        task_context.skew_s = skew_s
        self._scheduling_policy.adjust(len(requests))
        for task_context.request in requests:
            # The id is set before the claim. The host may interrupt a task as soon as it is
            # claimed, and an interrupt for any id but this one is ignored.
            self._current_id = task_context.request[0]
            if not claim(1):
                break  # the host has revoked the rest
            began = monotonic()
            # This frees the last task's arguments. That can be slow, so it follows the claim, which
            # shows the host that the last result is in the journal.
            task_id, target, args, _, _, extras = task_context.request
            try:
                if target is loaded and type(args) is tuple:
                    kwargs = _NO_KWARGS
                else:
                    function, args, kwargs = codec.load(target, args)
                    loaded = target
                context = variables.context.copy()
                if extras is not None:
                    request, call = task_context.request, (function, args, kwargs)
                    result = run(context, self._run_with_extras, extras, request, call)
                elif type(result := run(context, invoke, function, args, kwargs)) is CoroutineType:
                    result = self._await(result, context)
            except BaseException as error:
                kind, body = codec.error(error)
            else:
                if (
                    can_wait
                    and (extras is None or extras.job)
                    and type(result) in SCALARS
                    and result.__sizeof__() < max_scalar_bytes
                ):
                    kind, body = RESULTS, result
                else:
                    kind, body = codec.result(target, result)
                    is_small = type(body) is bytes and len(body) < MAX_RESULT_BYTES
                    if can_wait and extras is None and kind == RESULT and is_small:
                        kind = RESULTS
            self._current_id = 0
            seconds = monotonic() - began
            if self._stop_requested_id == task_id:
                self._children.kill_since_checkpoint()
                if self.reports_stacks:
                    self._report_interrupted(task_id, self._interrupted_at)
            elif seconds > MIN_SPAWN_S:
                self._children.checkpoint_after_task()
            if self._memory_limit:
                # Free the arguments and the result, so that they do not count towards the limit.
                args = kwargs = call = result = context = None  # type: ignore[assignment]
                if self._memory_limit.exceeded():
                    # This goes before the reply, or the host would answer that with another task.
                    send(frames.OVER_MEMORY_LIMIT)
            if kind == RESULTS:
                results.add(task_id, began - skew_s, seconds, body)
            else:
                results.flush()
                send(kind, body, task_id, began - skew_s, seconds)
        results.flush()
        self._current_id, task_context.request = 0, None

    def _run_with_extras(
        self, extras: Extras, request: Request, call: tuple[Function, Any, Any]
    ) -> Any:
        """Run a task that has extras, such as the caller's context, or is a stream or a batch."""
        _, target, _, _, _, _ = request
        codec, (function, args, _) = self._codec, call
        restore_context(extras, target)
        result: Any
        if extras.members is not None:
            result = run_batch(self._channel, codec, request, function)
        elif extras.is_chunk:
            result = run_chunk(codec, target, function, args, self._is_stopping)
        elif extras.job:
            result = invoke(function, *load_job_arguments(*args))
        else:
            result = invoke(*call)
        if extras.streams:
            return self._stream(request, result)
        if type(result) is CoroutineType:
            result = self._await(result)
        return result_to_json(result, codec.max_payload_bytes) if extras.job else result

    def _is_stopping(self) -> bool:
        return self._stop_requested_id == self._current_id

    def _stream(self, request: Request, result: Any) -> Any:
        self._writer = writer = StreamWriter(request, self._channel, self._codec)
        self._apply_credit()  # the reader may have left already
        request_pipe = self._channel.requests.fileno()
        try:
            if isinstance(result, AsyncIterable):
                self._loop.add_reader(request_pipe, self._read_ahead_or_stop)
                try:
                    return self._await(writer.write_items_async(result))
                finally:
                    self._loop.remove_reader(request_pipe)
                    os.set_blocking(request_pipe, True)  # uvloop made it non-blocking
            poll = select.poll()
            poll.register(request_pipe, select.POLLIN)

            def read_credit() -> None:
                while writer.blocked or poll.poll(0):
                    self._read_ahead()

            return writer.write_items(result, read_credit, self._suppress_interrupts)
        finally:
            self._writer = None

    def _read_ahead(self) -> None:
        """Read frames in the middle of a stream, to find its credit."""
        self._inbox += self._channel.receive()
        self._apply_credit()

    def _read_ahead_or_stop(self) -> None:
        try:
            self._read_ahead()
        except Exception:
            # The loop would only log the error, and go on waiting for credit that was lost.
            self._loop.stop()

    def _apply_credit(self) -> None:
        """Move the current task's CREDIT frames from the inbox to its stream writer."""
        for frame in list(self._inbox):
            kind, task_id, _, _, body = frame
            if kind == frames.CREDIT and task_id == self._current_id:
                assert self._writer is not None
                self._inbox.remove(frame)
                self._writer.on_credit(body)

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        return uvloop.new_event_loop()

    def _await(self, coroutine: Coroutine[Any, Any, Any], context: Context | None = None) -> Any:
        """Run a coroutine to its end on this worker's loop, where an interrupt can cancel it."""
        coroutine = hooks.wrap_coroutine(coroutine)
        self._coroutine = task = self._loop.create_task(coroutine, context=context)
        try:
            return self._loop.run_until_complete(task)
        finally:
            self._coroutine = None
            # If it stopped the loop it is unfinished, and must not resume during another call.
            task.cancel()

    def locate_tasks(self) -> dict[int, str]:
        task_id, stack = self._current_id, self._locate()
        return {task_id: stack} if task_id and task_id == self._current_id else {}

    def _locate(self) -> str:
        if (coroutine := self._coroutine) is not None:
            return of_task(coroutine, self._thread_id)
        return of_thread(self._thread_id)

    def on_interrupt(self, _: int, frame: FrameType | None) -> None:
        """Handle INTERRUPT_SIGNAL: stop the task that the control file names, if it is running.

        A coroutine is cancelled, and a plain handler gets `TaskInterrupted`. If the signal lands in
        Yatta's own code, where an exception could break the protocol, it is sent again shortly.
        """
        word = os.pread(self._control_file, frames.INTERRUPT_TARGET.size, 0)
        (task_id,) = frames.INTERRUPT_TARGET.unpack(word)
        if not task_id or task_id != self._current_id:
            return
        if self.reports_stacks and self._stop_requested_id != task_id:
            self._interrupted_at = self._locate()
        self._stop_requested_id = task_id
        if task_id == self._cleaning_up_id:
            self._acknowledge(task_id)  # it is cleaning up already
        elif self._coroutine is not None:
            self._acknowledge(task_id)
            self._loop.call_soon_threadsafe(self._cancel, self._coroutine)
        elif in_handler(frame):
            self._acknowledge(task_id)
            raise TaskInterrupted
        else:
            self._retry_interrupt(task_id)

    def _deliver_interrupt(self) -> None:
        """Raise the interrupt that `on_interrupt` had to put off, if there is one."""
        task_id = self._stop_requested_id
        is_pending = task_id == self._current_id != self._cleaning_up_id
        if task_id and is_pending and _thread.get_ident() == self._thread_id:
            if called_from_handler():
                self._acknowledge(task_id)
                raise TaskInterrupted
            self._retry_interrupt(task_id)

    def _retry_interrupt(self, task_id: int) -> None:
        if not imports.in_progress():  # else the end of the import delivers it
            # This uses `_thread` because `threading` takes locks that the interrupted code may
            # be holding.
            _thread.start_new_thread(self._signal_again, (task_id,))

    def _signal_again(self, task_id: int) -> None:
        time.sleep(RETRY_INTERRUPT_S)
        if self._current_id == task_id != self._cleaning_up_id:
            signal.pthread_kill(self._thread_id, frames.INTERRUPT_SIGNAL)

    def _acknowledge(self, task_id: int) -> None:
        """Erase the task's id from the control file, so that the host does not signal again.

        A second signal could make a call into C fail while the handler is cleaning up.
        """
        self._cleaning_up_id = task_id
        with suppress(OSError):  # a handler may have limited the size of files
            os.pwrite(self._control_file, frames.INTERRUPT_TARGET.pack(0), 0)

    def _suppress_interrupts(self) -> None:
        """Keep interrupts out of the current task, whose generator is about to be closed."""
        self._cleaning_up_id = self._current_id
        # The id is erased only if its signal has arrived. Otherwise a request to stop that is
        # still on its way would be lost, and the task's child processes would not be killed.
        if self._stop_requested_id == self._current_id:
            self._acknowledge(self._current_id)

    def _cancel(self, coroutine: asyncio.Task[Any]) -> None:
        """Cancel a coroutine, unless it is a stream that is already being closed."""
        if not (self._writer and self._writer.closing):
            coroutine.cancel()

    def _call_hook(self, hook: Function, context: Context) -> None:
        """No loop is running, so the hook may call `asyncio.run`."""
        if isinstance(outcome := context.run(hook), CoroutineType):
            self._await(outcome, context)


def _run_without_loop(coroutine: Coroutine[Any, Any, None]) -> None:
    """Run a `MountManager` method. In this worker it never suspends, so one step finishes it."""
    try:
        coroutine.send(None)
    except StopIteration:
        return
    raise AssertionError("a one-task worker's mounts must not suspend")
