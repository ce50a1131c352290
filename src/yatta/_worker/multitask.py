"""The many-task worker: `async def` handlers share its loop, and plain ones get a thread each."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import operator
from collections import deque
from collections.abc import AsyncIterable, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial
from types import CoroutineType, FunctionType
from typing import Any

import uvloop

from yatta._clock import monotonic
from yatta._task_context import TaskContext, current_context
from yatta._wire import frames
from yatta._wire.handlers import Function
from yatta._wire.ring import CorruptRingError
from yatta._wire.specs import Request, RequestView, Target, WorkerSpec
from yatta._worker import hooks, jobs
from yatta._worker.base import RETRY_INTERRUPT_S, BaseWorker
from yatta._worker.batches import run_batch
from yatta._worker.calls import invoke, restore_context
from yatta._worker.channel import Channel
from yatta._worker.chunks import run_chunk
from yatta._worker.stacks import of_task, of_thread
from yatta._worker.streams import StreamWriter
from yatta._worker.threads import ThreadCall

_STOP_WAIT_S = 1.0  # how long teardown waits for tasks that are being stopped

# A crowd of tasks is cancelled this many at a time. Otherwise all of their clean-up would run in
# one turn of the loop, and the silence would look to the host like a blocked loop.
_CANCELS_PER_TURN = 16
_MAX_RETRY_INTERRUPT_S = 0.05
_MAX_STACKS = 32

_is_async_function = lru_cache(maxsize=1024)(inspect.iscoroutinefunction)


class MultitaskWorker(BaseWorker):
    """Reads frames on an event loop, and runs each request as an asyncio task."""

    def __init__(self, spec: WorkerSpec, channel: Channel) -> None:
        super().__init__(spec, channel)
        self._loop = uvloop.new_event_loop()
        self._threads = ThreadPoolExecutor(spec.concurrency, thread_name_prefix=spec.worker.id)
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._thread_calls: dict[int, ThreadCall] = {}
        self._control_tasks: set[asyncio.Task[None]] = set()  # for MOUNT, UNMOUNT and STOP frames
        self._writers: dict[int, StreamWriter] = {}
        self._to_cancel: deque[int] = deque()
        self._cancelled: set[int] = set()
        self._finished = False
        self._failure: Exception | None = None

    def serve(self) -> None:
        """Run the loop until the host sends STOP or goes away, or the channel fails."""
        asyncio.set_event_loop(self._loop)
        request_socket = self._channel.request_socket.fileno()
        self._loop.add_reader(request_socket, self._run_or_exit, self._handle_frames)
        self._loop.call_soon(self._run_or_exit, self._handle_frames)
        while not self._finished:
            # A callback or task that a handler left running may raise one of these, which stops
            # the loop. The other tasks must not end with it, so the loop is run again.
            with suppress(SystemExit, KeyboardInterrupt):
                self._loop.run_forever()
        self._loop.remove_reader(request_socket)
        self._threads.shutdown(wait=False)
        if self._failure is not None:
            raise self._failure
        self._loop.close()

    def _run_or_exit(self, step: Callable[..., None], *args: Any) -> None:
        """Run a step that uses the channel, and end the worker if it fails.

        The loop would only log the failure, and the host would wait for ever for the lost frame.
        """
        try:
            if self._failure is None:
                step(*args)
        except Exception as error:
            self._failure = error
        if self._failure is not None:
            self._finish()

    def _handle_frames(self) -> None:
        """Handle the frames that have arrived.

        The loop starts tasks and `call_soon` callbacks in the order in which they were made, so
        each frame takes effect after those before it.
        """
        loop, channel = self._loop, self._channel
        try:
            channel.on_readable()
        except BrokenPipeError:
            self._finish()
            return
        while channel.inbox:
            frame = channel.inbox.popleft()
            kind, task_id, body = frame.kind, frame.task_id, frame.body
            if kind == frames.RUN:
                self._tasks[task_id] = loop.create_task(
                    self._run(channel.request_for(frame)), context=self.variables.context.copy()
                )
            elif kind == frames.CREDIT:
                loop.call_soon(self._run_or_exit, self._apply_credit, task_id, body)
            elif kind == frames.PING:
                loop.call_soon(self._run_or_exit, self._channel.send, frames.PONG)
            elif kind == frames.CANCEL:
                loop.call_soon(self._queue_cancel, task_id)
            elif kind in (frames.MOUNT, frames.UNMOUNT, frames.STOP):
                control = loop.create_task(
                    self._handle_control_frame(kind, body, set(self._control_tasks))
                )
                self._control_tasks.add(control)
                control.add_done_callback(self._control_tasks.discard)
            elif not channel.absorb(frame):
                self._update(frame)

    async def _run(self, request: Request) -> None:
        """Claim one task, run it and reply. This is the per-task path."""
        task_id, target, payload, deadline, attempt, extras = request
        try:
            if not self._channel.claim():
                del self._tasks[task_id]  # the host has revoked it
                return
        except CorruptRingError as corruption:
            self._failure = corruption
            self._finish()
            return
        began, codec = monotonic(), self._codec
        result: Any = None
        error: BaseException | None = None
        job: jobs.JobCall | None = None
        try:
            # The payload is left out, because whatever the task starts will keep this context.
            without_payload = task_id, target, None, deadline, attempt, extras
            own = self.task_context
            current_context.set(TaskContext(own.worker, own.send, without_payload))
            function, args, kwargs = codec.load(target, payload)
            if function is operator.call:  # the real callable was sent as the first argument
                function, *args = args
                is_async = inspect.iscoroutinefunction(function)
            elif type(function) is FunctionType:
                is_async = _is_async_function(function)
            else:  # it may have no hash, and so cannot be cached
                is_async = inspect.iscoroutinefunction(function)
            if extras is not None:
                restore_context(extras, target)
                if extras.members is not None:
                    function, args = run_batch, (self._channel, codec, request, function)
                    if is_async:
                        function, args = _await_if_any, (run_batch(*args),)
                elif extras.job:
                    job = jobs.JobCall(function, *args)
                    args, kwargs = job.args, job.kwargs
                elif extras.is_chunk:
                    is_stopping = partial(self._cancelled.__contains__, task_id)
                    function, args = run_chunk, (codec, target, function, args, is_stopping)
                    is_async = False
            if extras is not None and extras.streams:
                result, error = None, await self._stream(request, function, args, kwargs)
            elif is_async and hooks.installed is None:
                result = await function(*args, **kwargs)
            elif is_async:
                result = await hooks.wrap_coroutine(function(*args, **kwargs))
            else:
                result, error = await self._run_on_thread(
                    task_id, ThreadCall(function, args, kwargs)
                )
                if type(result) is CoroutineType:
                    result = await hooks.wrap_coroutine(result)
        except BaseException as raised:
            error = raised
        if job is not None:
            try:
                result, error = job.reply(result, error, codec.max_payload_bytes), None
            except BaseException as raised:
                error = raised
        self._run_or_exit(self._reply, task_id, target, result, error, began)

    def _reply(
        self,
        task_id: int,
        target: Target,
        result: Any,
        error: BaseException | None,
        began: float,
    ) -> None:
        codec = self._codec
        if task_id in self._cancelled:
            self._cancelled.remove(task_id)
            kind, body = codec.stopped(error)
        else:
            kind, body = codec.result(target, result) if error is None else codec.error(error)
        del self._tasks[task_id]
        if self._memory_limit and self._memory_limit.exceeded():
            # This goes before the reply, or the host would answer that with another task.
            self._channel.send(frames.OVER_MEMORY_LIMIT)
        self._channel.send(kind, body, task_id, began, monotonic() - began)

    async def _stream(
        self, request: Request, function: Function, args: Any, kwargs: dict[str, Any]
    ) -> BaseException | None:
        """Send the items that a handler yields. Return the error if it raised on a thread."""
        task_id = RequestView(*request).task_id
        self._writers[task_id] = writer = StreamWriter(request, self._channel, self._codec)

        def write_items() -> Any:
            # A plain generator runs on one thread from start to finish, because it may hold
            # something that is bound to a thread, such as a SQLite connection.
            items = invoke(function, args, kwargs)
            if isinstance(items, AsyncIterable):
                return items
            return writer.write_items(items, writer.wait_for_credit)

        try:
            if inspect.isasyncgenfunction(function):
                items, error = function(*args, **kwargs), None
            else:
                items, error = await self._run_on_thread(task_id, ThreadCall(write_items, (), {}))
            if items is not None:
                await hooks.wrap_coroutine(writer.write_items_async(items))
        finally:
            del self._writers[task_id]
        return error

    def _apply_credit(self, task_id: int, body: bytes) -> None:
        if writer := self._writers.get(task_id):
            writer.on_credit(body)

    async def _run_on_thread(
        self, task_id: int, call: ThreadCall
    ) -> tuple[Any, BaseException | None]:
        """Run a call on the thread pool, in this task's context. Return (result, error)."""
        self._thread_calls[task_id] = call
        if task_context := current_context.get():
            task_context.deliver_interrupt = call.deliver_interrupt
        try:
            context = contextvars.copy_context()
            return await self._loop.run_in_executor(self._threads, context.run, call.run)
        finally:
            del self._thread_calls[task_id]

    def locate_tasks(self) -> dict[int, str]:
        return {task_id: self._locate(task_id) for task_id in list(self._tasks)[:_MAX_STACKS]}

    def _locate(self, task_id: int) -> str:
        if call := self._thread_calls.get(task_id):
            return of_thread(call.thread_id)
        task = self._tasks.get(task_id)
        return of_task(task, self._thread_id) if task else ""

    def _queue_cancel(self, task_id: int) -> None:
        if not self._to_cancel:
            self._loop.call_soon(self._cancel_some)
        self._to_cancel.append(task_id)

    def _cancel_some(self) -> None:
        for _ in range(min(len(self._to_cancel), _CANCELS_PER_TURN)):
            if (task_id := self._to_cancel.popleft()) in self._tasks:
                self._cancelled.add(task_id)
                if self.reports_stacks:
                    self._run_or_exit(self._report_interrupted, task_id, self._locate(task_id))
                self._cancel(task_id)
        if self._to_cancel:
            self._loop.call_soon(self._cancel_some)

    def _cancel(self, task_id: int, retry_s: float = RETRY_INTERRUPT_S) -> None:
        """Interrupt a task's thread or cancel its coroutine, unless its stream is closing."""
        if call := self._thread_calls.get(task_id):
            if not call.interrupt():
                next_retry_s = min(2 * retry_s, _MAX_RETRY_INTERRUPT_S)
                self._loop.call_later(retry_s, self._cancel, task_id, next_retry_s)
        elif task := self._tasks.get(task_id):
            writer = self._writers.get(task_id)
            if not (writer and writer.closing):
                task.cancel()

    async def _handle_control_frame(
        self, kind: int, body: bytes, earlier: set[asyncio.Task[None]]
    ) -> None:
        """Handle MOUNT, UNMOUNT or STOP. `earlier` holds the tasks for earlier such frames."""
        if kind == frames.MOUNT:
            await self._mounts.mount(body)
        elif kind == frames.UNMOUNT:
            await self._mounts.unmount(body)
        elif kind == frames.STOP:
            if unfinished := {*earlier, *self._tasks.values()}:
                await asyncio.wait(unfinished, timeout=_STOP_WAIT_S)
            await self._mounts.tear_down_all()
            self._finish()

    async def _call_hook(self, hook: Function, context: contextvars.Context) -> None:
        if isinstance(outcome := context.run(hook), CoroutineType):
            await asyncio.create_task(outcome, context=context)

    def _finish(self) -> None:
        self._finished = True
        self._loop.stop()


async def _await_if_any(pending: Awaitable[None] | None) -> None:
    if pending is not None:
        await pending
