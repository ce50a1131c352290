"""The many-task worker: `async def` handlers share its loop, and plain ones get a thread each."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import operator
import pickle
from collections.abc import AsyncIterable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from time import monotonic
from types import CoroutineType
from typing import Any

import uvloop

from yatta._task_context import TaskContext, current_context
from yatta._wire import frames
from yatta._wire.specs import Request, WorkerSpec
from yatta._worker import logs
from yatta._worker.calls import Codec, adopt_context, invoke
from yatta._worker.channel import Channel
from yatta._worker.memory import MemoryLimit
from yatta._worker.mounts import Function, Mount
from yatta._worker.serial import RETRY_INTERRUPT_S
from yatta._worker.streams import StreamWriter
from yatta._worker.threads import ThreadCall

_LAST_TASKS_S = 1.0  # how long teardown waits for tasks that are being stopped

_is_async = lru_cache(maxsize=1024)(inspect.iscoroutinefunction)


class MultitaskWorker:
    def __init__(self, spec: WorkerSpec, channel: Channel) -> None:
        self._channel = channel
        self._codec = Codec(spec.max_payload_bytes)
        self._functions = self._codec.functions
        self._memory = spec.max_memory_bytes and MemoryLimit(spec.max_memory_bytes)
        self._loop = uvloop.new_event_loop()
        self._threads = ThreadPoolExecutor(spec.concurrency, thread_name_prefix=spec.worker_id)
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._thread_calls: dict[int, ThreadCall] = {}
        self._chores: set[asyncio.Task[None]] = set()
        self._writers: dict[int, StreamWriter] = {}
        self._finished = False
        self._failure: Exception | None = None
        self.task_context = TaskContext(spec.worker_id, channel.send)

    def serve(self) -> None:
        current_context.set(self.task_context)
        asyncio.set_event_loop(self._loop)
        self._loop.add_reader(self._channel.requests.fileno(), self._or_die, self._read)
        while not self._finished:
            # Something that a handler left running must not take the other tasks with it.
            with suppress(SystemExit, KeyboardInterrupt):
                self._loop.run_forever()
        self._loop.remove_reader(self._channel.requests.fileno())
        self._threads.shutdown(wait=False)
        if self._failure is not None:
            raise self._failure
        self._loop.close()

    def _or_die(self, step: Callable[..., None], *args: Any) -> None:
        """The loop would only log a failure, and the host would wait for ever for what was lost."""
        try:
            if self._failure is None:
                step(*args)
        except Exception as error:
            self._failure = error
        if self._failure is not None:
            self._finish()

    def _read(self) -> None:
        # Tasks and `call_soon` run in order, so each order takes effect after those before it.
        loop = self._loop
        try:
            received = self._channel.receive()
        except BrokenPipeError:
            self._finish()
            return
        for kind, task_id, skew_s, _, body in received:
            if kind == frames.RUN:
                for request in self._channel.requests_in(body, task_id):
                    self._tasks[request[0]] = loop.create_task(self._run(request, skew_s))
            elif kind == frames.LEVELS:
                logs.follow(body)
            elif kind == frames.CREDIT:
                loop.call_soon(self._or_die, self._credit, task_id, body)
            elif kind == frames.PING:
                loop.call_soon(self._or_die, self._channel.send, frames.PONG)
            elif kind == frames.CANCEL:
                loop.call_soon(self._cancel, task_id)
            else:
                chore = loop.create_task(self._do_chore(kind, body, set(self._chores)))
                self._chores.add(chore)
                chore.add_done_callback(self._chores.discard)

    async def _run(self, request: Request, skew_s: float) -> None:
        task_id, target, payload, _, _, extras = request
        if not self._channel.claim(1):
            del self._tasks[task_id]  # the host took it back
            return
        began, codec = monotonic(), self._codec
        result: Any = None
        error: BaseException | None = None
        try:
            current_context.set(
                TaskContext(self.task_context.worker_id, self.task_context.send, request, skew_s)
            )
            function, args, kwargs = codec.load(target, payload)
            if function is operator.call:
                function, *args = args
                is_async = inspect.iscoroutinefunction(function)
            else:
                is_async = _is_async(function)
            if extras is not None:
                adopt_context(extras, target)
            if extras is not None and extras.streams:
                result, error = None, await self._stream(request, function, args, kwargs)
            elif is_async:
                result = await function(*args, **kwargs)
            else:
                result, error = await self._on_thread(task_id, ThreadCall(function, args, kwargs))
                if type(result) is CoroutineType:
                    result = await result
        except BaseException as raised:
            error = raised
        self._or_die(self._reply, request, result, error, began, skew_s)

    def _reply(
        self,
        request: Request,
        result: Any,
        error: BaseException | None,
        began: float,
        skew_s: float,
    ) -> None:
        task_id, codec = request[0], self._codec
        kind, body = codec.result(request[1], result) if error is None else codec.error(error)
        del self._tasks[task_id]
        if self._memory and self._memory.passed():
            self._channel.send(frames.OVER_MEMORY_LIMIT)
        self._channel.send(kind, body, task_id, began - skew_s, monotonic() - began)

    async def _stream(
        self, request: Request, function: Function, args: Any, kwargs: dict[str, Any]
    ) -> BaseException | None:
        self._writers[request[0]] = writer = StreamWriter(request, self._channel, self._codec)

        def write_items() -> Any:
            # On one thread from first to last, as a generator that holds SQLite needs.
            items = invoke(function, args, kwargs)
            if isinstance(items, AsyncIterable):
                return items
            return writer.write_items(items, writer.wait_for_credit)

        try:
            if inspect.isasyncgenfunction(function):
                items, error = function(*args, **kwargs), None
            else:
                items, error = await self._on_thread(request[0], ThreadCall(write_items, (), {}))
            if items is not None:
                await writer.write_items_async(items)
        finally:
            del self._writers[request[0]]
        return error

    def _credit(self, task_id: int, body: bytes) -> None:
        if writer := self._writers.get(task_id):
            writer.on_credit(body)

    async def _on_thread(self, task_id: int, call: ThreadCall) -> tuple[Any, BaseException | None]:
        self._thread_calls[task_id] = call
        try:
            context = contextvars.copy_context()
            return await self._loop.run_in_executor(self._threads, context.run, call.run)
        finally:
            del self._thread_calls[task_id]

    def _cancel(self, task_id: int) -> None:
        if call := self._thread_calls.get(task_id):
            if not call.interrupt():
                self._loop.call_later(RETRY_INTERRUPT_S, self._cancel, task_id)
        elif task := self._tasks.get(task_id):
            writer = self._writers.get(task_id)
            if not (writer and writer.closing):
                task.cancel()

    async def _do_chore(self, kind: int, body: bytes, earlier: set[asyncio.Task[None]]) -> None:
        if kind == frames.MOUNT:
            await self._mount(body)
        elif kind == frames.UNMOUNT:
            await self._unmount(body.decode())
            self._channel.send(frames.MOUNTED, pickle.dumps(()))
        elif kind == frames.STOP:
            if unfinished := {*earlier, *self._tasks.values()}:
                await asyncio.wait(unfinished, timeout=_LAST_TASKS_S)
            for graph_id in reversed(list(self._functions.mounts)):
                await self._unmount(graph_id)
            self._finish()

    def _finish(self) -> None:
        self._finished = True
        self._loop.stop()

    async def _mount(self, body: bytes) -> None:
        try:
            mount = Mount(pickle.loads(body))
            await _call_hook(mount.setup)
        except BaseException as error:
            self._channel.send(frames.MOUNT_FAILED, self._codec.error(error)[1])
        else:
            self._functions.mounts[mount.graph_id] = mount
            self._channel.send(frames.MOUNTED, pickle.dumps(tuple(mount.handlers)))

    async def _unmount(self, graph_id: str) -> None:
        if mount := self._functions.unmount(graph_id):
            try:
                await _call_hook(mount.teardown)
            except BaseException:
                mount.log_failed_teardown()


async def _call_hook(hook: Function) -> None:
    if isinstance(outcome := hook(), CoroutineType):
        await outcome
