"""The one-task worker: runs each task on its main thread, where a signal can interrupt it."""

from __future__ import annotations

import _thread
import asyncio
import os
import pickle
import select
import signal
import time
from collections import deque
from collections.abc import AsyncIterable, Coroutine
from contextlib import suppress
from contextvars import copy_context
from functools import cached_property
from time import monotonic
from types import CoroutineType, FrameType
from typing import Any

import uvloop

from yatta._errors import TaskInterrupted
from yatta._task_context import TaskContext, current_context
from yatta._wire import frames
from yatta._wire.frames import Frame
from yatta._wire.specs import Extras, Request, WorkerSpec
from yatta._worker import logs
from yatta._worker.calls import Codec, adopt_context, in_handler, invoke
from yatta._worker.channel import Channel
from yatta._worker.child_processes import QUICKEST_SPAWN_S, ChildProcesses
from yatta._worker.memory import MemoryLimit
from yatta._worker.mounts import Function, Mount
from yatta._worker.scheduling_policy import SchedulingPolicy
from yatta._worker.streams import StreamWriter

RETRY_INTERRUPT_S = 0.001


class SerialWorker:
    def __init__(self, spec: WorkerSpec, channel: Channel, control_file: int) -> None:
        self._channel = channel
        self._control_file = control_file
        self._codec = Codec(spec.max_payload_bytes)
        self._functions = self._codec.functions
        self._memory = spec.max_memory_bytes and MemoryLimit(spec.max_memory_bytes)
        self._children = ChildProcesses()
        self._scheduling_policy = SchedulingPolicy()
        self._current = 0  # the id of the task in hand
        self._stopped = 0  # the id of the last task that was asked to stop
        self._interrupted = 0  # the id of the last task that needs no more asking
        self._coroutine: asyncio.Task[Any] | None = None
        self._writer: StreamWriter | None = None
        self._inbox: deque[Frame] = deque()  # a stream reads ahead, in search of credit
        self.task_context = TaskContext(spec.worker_id, channel.send)

    def serve(self) -> None:
        current_context.set(self.task_context)
        try:
            self._serve_requests()
            for graph_id in reversed(list(self._functions.mounts)):
                self._unmount(graph_id)
        finally:
            self._children.close()
            if "_loop" in vars(self):
                self._loop.close()

    def _serve_requests(self) -> None:
        channel, inbox = self._channel, self._inbox
        while True:
            while not inbox:
                inbox += channel.receive()
            kind, number, skew_s, _, body = inbox.popleft()
            if kind == frames.RUN:
                self._run(channel.requests_in(body, number), skew_s)
            elif kind == frames.PING:
                channel.send(frames.PONG)
            elif kind == frames.LEVELS:
                logs.follow(body)
            elif kind == frames.MOUNT:
                self._mount(body)
            elif kind == frames.UNMOUNT:
                self._unmount(body.decode())
                channel.send(frames.MOUNTED, pickle.dumps(()))
            elif kind == frames.STOP:
                return

    def _run(self, requests: list[Request], skew_s: float) -> None:
        claim, send, codec, task_context = (
            self._channel.claim,
            self._channel.send,
            self._codec,
            self.task_context,
        )
        task_context.skew_s = skew_s
        self._scheduling_policy.suit(len(requests))
        for task_context.request in requests:
            task_id, target, payload, _, _, extras = task_context.request
            self._current = task_id  # before the claim, so an interrupt cannot come too early
            if not claim(1):
                break  # the host took the rest back
            began = monotonic()
            try:
                call = codec.load(target, payload)
                if extras is not None:
                    result = copy_context().run(self._run_with, extras, task_context.request, call)
                elif type(result := invoke(*call)) is CoroutineType:
                    result = self._await(result)
            except BaseException as error:
                kind, body = codec.error(error)
            else:
                kind, body = codec.result(target, result)
            self._current = 0
            seconds = monotonic() - began
            if self._stopped == task_id:
                self._children.kill_newcomers()
            elif seconds > QUICKEST_SPAWN_S:
                self._children.mark_task()
            if self._memory:
                call = result = None  # type: ignore[assignment]
                if self._memory.passed():
                    send(
                        frames.OVER_MEMORY_LIMIT
                    )  # first, so that the host does not answer with another task
            send(kind, body, task_id, began - skew_s, seconds)
        self._current, task_context.request = 0, None

    def _run_with(self, extras: Extras, request: Request, call: tuple[Function, Any, Any]) -> Any:
        adopt_context(extras, request[1])
        result = invoke(*call)
        if not extras.streams:
            return self._await(result) if type(result) is CoroutineType else result
        self._writer = writer = StreamWriter(request, self._channel, self._codec)
        self._pass_on_credit()  # the reader may have left already
        requests = self._channel.requests.fileno()
        try:
            if isinstance(result, AsyncIterable):
                self._loop.add_reader(requests, self._read_ahead_or_stop)
                try:
                    return self._await(writer.write_items_async(result))
                finally:
                    self._loop.remove_reader(requests)
                    os.set_blocking(requests, True)  # as it was before uvloop watched it
            poll = select.poll()
            poll.register(requests, select.POLLIN)

            def listen() -> None:
                while writer.blocked or poll.poll(0):
                    self._read_ahead()

            return writer.write_items(result, listen, self._spare_clean_up)
        finally:
            self._writer = None

    def _read_ahead(self) -> None:
        self._inbox += self._channel.receive()
        self._pass_on_credit()

    def _read_ahead_or_stop(self) -> None:
        try:
            self._read_ahead()
        except Exception:
            self._loop.stop()  # it would only log this, and go on waiting for credit that was lost

    def _pass_on_credit(self) -> None:
        for frame in [each for each in self._inbox if each[:2] == (frames.CREDIT, self._current)]:
            assert self._writer is not None
            self._inbox.remove(frame)
            self._writer.on_credit(frame[-1])

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        return uvloop.new_event_loop()

    def _await(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        self._coroutine = task = self._loop.create_task(coroutine)
        try:
            return self._loop.run_until_complete(task)
        finally:
            self._coroutine = None
            task.cancel()  # if it stopped the loop, it must not resume during another call

    def on_interrupt(self, _: int, frame: FrameType | None) -> None:
        word = os.pread(self._control_file, frames.INTERRUPT_TARGET.size, 0)
        (task_id,) = frames.INTERRUPT_TARGET.unpack(word)
        if not task_id or task_id != self._current:
            return
        self._stopped = task_id
        if task_id == self._interrupted:
            self._acknowledge(task_id)  # it is cleaning up already
        elif self._coroutine is not None:
            self._acknowledge(task_id)
            self._loop.call_soon_threadsafe(self._cancel, self._coroutine)
        elif in_handler(frame):
            self._acknowledge(task_id)
            raise TaskInterrupted
        else:
            # `threading` takes locks that the code we are interrupting may hold.
            _thread.start_new_thread(self._signal_again, (_thread.get_ident(), task_id))

    def _signal_again(self, thread_id: int, task_id: int) -> None:
        time.sleep(RETRY_INTERRUPT_S)
        if self._current == task_id != self._interrupted:
            signal.pthread_kill(thread_id, frames.INTERRUPT_SIGNAL)

    def _acknowledge(self, task_id: int) -> None:
        """Spares the handler's clean-up a second signal, which can fail a call into C."""
        self._interrupted = task_id
        with suppress(OSError):  # a handler may have limited the size of files
            os.pwrite(self._control_file, frames.INTERRUPT_TARGET.pack(0), 0)

    def _spare_clean_up(self) -> None:
        self._interrupted = self._current
        if self._stopped == self._current:  # else the erasure could swallow a request on its way
            self._acknowledge(self._current)

    def _cancel(self, coroutine: asyncio.Task[Any]) -> None:
        if not (self._writer and self._writer.closing):
            coroutine.cancel()

    def _mount(self, body: bytes) -> None:
        try:
            mount = Mount(pickle.loads(body))
            self._call_hook(mount.setup)
        except BaseException as error:
            self._channel.send(frames.MOUNT_FAILED, self._codec.error(error)[1])
        else:
            self._functions.mounts[mount.graph_id] = mount
            self._children.mark_mount()
            self._channel.send(frames.MOUNTED, pickle.dumps(tuple(mount.handlers)))

    def _unmount(self, graph_id: str) -> None:
        if mount := self._functions.unmount(graph_id):
            try:
                self._call_hook(mount.teardown)
            except BaseException:
                mount.log_failed_teardown()

    def _call_hook(self, hook: Function) -> None:
        if isinstance(outcome := hook(), CoroutineType):
            self._await(outcome)
