"""The one-task worker: runs each task on its main thread, where a signal can interrupt it."""

from __future__ import annotations

import _thread
import asyncio
import os
import signal
import time
from collections.abc import AsyncIterable, Coroutine
from contextlib import suppress
from contextvars import Context
from functools import cached_property
from types import CoroutineType, FrameType
from typing import Any

import uvloop

from yatta._errors import TaskInterrupted
from yatta._wire import frames
from yatta._wire.handlers import Function
from yatta._wire.specs import Extras, Request, WorkerSpec
from yatta._worker import hooks, imports, jobs
from yatta._worker.base import RETRY_INTERRUPT_S, BaseWorker
from yatta._worker.batches import run_batch
from yatta._worker.calls import called_from_handler, in_handler, invoke, restore_context
from yatta._worker.channel import Channel
from yatta._worker.child_processes import ChildProcesses
from yatta._worker.chunks import run_chunk
from yatta._worker.stacks import of_task, of_thread
from yatta._worker.streams import StreamWriter
from yatta._worker.task_loop import TaskLoop


class SerialWorker(BaseWorker):
    """Handles frames in order, and runs one task at a time.

    It has an event loop only for `async def` handlers and hooks, and the loop runs only while one
    of those does.
    """

    def __init__(self, spec: WorkerSpec, channel: Channel) -> None:
        super().__init__(spec, channel)
        self._control_file = channel.control_file.fileno()
        self._tasks = TaskLoop(
            channel, self._codec, self.task_context, self.variables, self._memory_limit, self
        )
        self._children = ChildProcesses()
        self._mounts.on_mounted = self._children.checkpoint_after_mount
        self.task_context.deliver_interrupt = self._deliver_interrupt
        self._cleaning_up_id = 0  # the last task that is cleaning up, and must not be interrupted
        self._interrupted_at = ""  # the stack of the last task that was asked to stop, at the time
        self._coroutine: asyncio.Task[Any] | None = None
        self._writer: StreamWriter | None = None

    def serve(self) -> None:
        try:
            self._handle_frames()
            _run_without_loop(self._mounts.tear_down_all())
        finally:
            self._children.close()
            if "_loop" in vars(self):  # the loop is only made on first use
                self._loop.close()

    def _handle_frames(self) -> None:
        while (frame := self._tasks.run_tasks()).kind != frames.STOP:
            if frame.kind == frames.PING:
                self._channel.send(frames.PONG)
            elif frame.kind == frames.MOUNT:
                _run_without_loop(self._mounts.mount(frame.body))
            elif frame.kind == frames.UNMOUNT:
                _run_without_loop(self._mounts.unmount(frame.body))
            else:
                self._update(frame)

    def after_stopped_task(self, task_id: int) -> None:
        self._children.kill_since_checkpoint()
        if self.reports_stacks:
            self._report_interrupted(task_id, self._interrupted_at)

    def after_slow_task(self) -> None:
        self._children.checkpoint_after_task()

    def run_with_extras(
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
            return self._run_job(function, jobs.JobCall(function, *args))
        else:
            result = invoke(*call)
        if extras.streams:
            return self._stream(request, result)
        return self.run_coroutine(result) if type(result) is CoroutineType else result

    def _run_job(self, function: Function, job: jobs.JobCall) -> object:
        try:
            result = invoke(function, job.args, job.kwargs)
            if type(result) is CoroutineType:
                result = self.run_coroutine(result)
        except BaseException as error:
            return job.reply(None, error, self._codec.max_payload_bytes)
        return job.reply(result, None, self._codec.max_payload_bytes)

    def _is_stopping(self) -> bool:
        return self._tasks.stop_requested_id == self._tasks.current_id

    def _stream(self, request: Request, result: Any) -> Any:
        self._writer = writer = StreamWriter(request, self._channel, self._codec)
        self._apply_credit()  # the reader may have left already
        channel = self._channel
        try:
            if isinstance(result, AsyncIterable):
                self._loop.add_reader(channel.request_socket.fileno(), self._read_credit_or_stop)
                try:
                    self._read_credit()
                    return self.run_coroutine(writer.write_items_async(result))
                finally:
                    self._loop.remove_reader(channel.request_socket.fileno())

            def await_credit() -> None:
                if channel.receive():
                    self._apply_credit()
                while writer.blocked:
                    channel.await_frames()
                    self._apply_credit()

            return writer.write_items(result, await_credit, self._suppress_interrupts)
        finally:
            self._writer = None

    def _read_credit(self) -> None:
        self._channel.on_readable()
        self._apply_credit()

    def _read_credit_or_stop(self) -> None:
        try:
            self._read_credit()
        except Exception:
            # The loop would only log the error, and go on waiting for credit that was lost.
            self._loop.stop()

    def _apply_credit(self) -> None:
        """Move the current task's CREDIT frames to its stream writer, and leave the others."""
        for frame in list(self._channel.inbox):
            if frame.kind == frames.CREDIT and frame.task_id == self._tasks.current_id:
                assert self._writer is not None
                self._channel.inbox.remove(frame)
                self._writer.on_credit(frame.body)

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        return uvloop.new_event_loop()

    def run_coroutine(
        self, coroutine: Coroutine[Any, Any, Any], context: Context | None = None
    ) -> Any:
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
        task_id, stack = self._tasks.current_id, self._locate()
        return {task_id: stack} if task_id and task_id == self._tasks.current_id else {}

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
        if not task_id or task_id != self._tasks.current_id:
            return
        if self.reports_stacks and self._tasks.stop_requested_id != task_id:
            self._interrupted_at = self._locate()
        self._tasks.stop_requested_id = task_id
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
        task_id = self._tasks.stop_requested_id
        is_pending = task_id == self._tasks.current_id != self._cleaning_up_id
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
        if self._tasks.current_id == task_id != self._cleaning_up_id:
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
        self._cleaning_up_id = self._tasks.current_id
        # The id is erased only if its signal has arrived. Otherwise a request to stop that is
        # still on its way would be lost, and the task's child processes would not be killed.
        if self._tasks.stop_requested_id == self._tasks.current_id:
            self._acknowledge(self._tasks.current_id)

    def _cancel(self, coroutine: asyncio.Task[Any]) -> None:
        """Cancel a coroutine, unless it is a stream that is already being closed."""
        if not (self._writer and self._writer.closing):
            coroutine.cancel()

    def _call_hook(self, hook: Function, context: Context) -> None:
        """No loop is running, so the hook may call `asyncio.run`."""
        if isinstance(outcome := context.run(hook), CoroutineType):
            self.run_coroutine(outcome, context)


def _run_without_loop(coroutine: Coroutine[Any, Any, None]) -> None:
    """Run a `MountManager` method. In this worker it never suspends, so one step finishes it."""
    try:
        coroutine.send(None)
    except StopIteration:
        return
    raise AssertionError("a one-task worker's mounts must not suspend")
