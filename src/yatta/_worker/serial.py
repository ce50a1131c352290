"""The one-task worker: runs each task on its main thread, where a signal can interrupt it."""

from __future__ import annotations

import _thread
import asyncio
import os
import pickle
import signal
import time
from collections.abc import Coroutine
from functools import cached_property
from time import perf_counter
from types import CoroutineType, FrameType
from typing import Any

import uvloop

from yatta._errors import TaskInterrupted
from yatta._wire import frames
from yatta._wire.specs import Order, WorkerSpec
from yatta._worker.calls import Codec, in_handler, invoke
from yatta._worker.channel import Channel
from yatta._worker.handlers import Function, Mount
from yatta._worker.memory import MemoryLimit
from yatta._worker.offspring import QUICKEST_SPAWN_S, Offspring

RETRY_INTERRUPT_S = 0.001


class SerialWorker:
    def __init__(self, spec: WorkerSpec, channel: Channel, notebook: int) -> None:
        self._channel = channel
        self._notebook = notebook
        self._codec = Codec(spec.max_payload_bytes)
        self._functions = self._codec.functions
        self._memory = spec.max_memory_bytes and MemoryLimit(spec.max_memory_bytes)
        self._offspring = Offspring()
        self._current = 0  # the id of the task in hand
        self._stopped = 0  # the id of the last task that was asked to stop
        self._interrupted = 0  # the id of the last task that the request reached
        self._coroutine: asyncio.Task[Any] | None = None
        signal.signal(frames.INTERRUPT_SIGNAL, self._on_interrupt)

    def serve(self) -> None:
        channel = self._channel
        while True:
            for kind, number, _, body in channel.receive():
                if kind == frames.RUN:
                    self._run(channel.orders_in(body, number))
                elif kind == frames.PING:
                    channel.send(frames.PONG)
                elif kind == frames.MOUNT:
                    self._mount(body)
                elif kind == frames.UNMOUNT:
                    self._unmount(body.decode())
                    channel.send(frames.MOUNTED, pickle.dumps(()))
                elif kind == frames.STOP:
                    for graph_id in reversed(list(self._functions.mounts)):
                        self._unmount(graph_id)
                    return

    def _run(self, orders: list[Order]) -> None:
        claim, send, codec = self._channel.claim, self._channel.send, self._codec
        for task_id, target, payload in orders:
            self._current = task_id  # before the claim, so an interrupt cannot come too early
            if not claim(1):
                break  # the host took the rest back
            began = perf_counter()
            try:
                result = invoke(*codec.load(target, payload))
                if type(result) is CoroutineType:
                    result = self._await(result)
            except BaseException as error:
                kind, body = codec.error(error)
            else:
                kind, body = codec.result(target, result)
            result = None
            self._current = 0
            seconds = perf_counter() - began
            if self._stopped == task_id:
                self._offspring.kill_newcomers()
            elif seconds > QUICKEST_SPAWN_S:
                self._offspring.mark_task()
            if self._memory and self._memory.passed():
                send(frames.HEAVY)  # first, so that the host does not answer with another task
            send(kind, body, task_id, seconds)
        self._current = 0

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

    def _on_interrupt(self, _: int, frame: FrameType | None) -> None:
        word = os.pread(self._notebook, frames.INTERRUPT_TARGET.size, 0)
        (task_id,) = frames.INTERRUPT_TARGET.unpack(word)
        if task_id != self._current or task_id in (0, self._interrupted):
            return
        self._stopped = task_id
        if self._coroutine is not None:
            self._interrupted = task_id
            self._loop.call_soon_threadsafe(self._coroutine.cancel)
        elif in_handler(frame):
            self._interrupted = task_id
            raise TaskInterrupted
        else:
            # `threading` takes locks that the code we are interrupting may hold.
            _thread.start_new_thread(_signal_again, (_thread.get_ident(),))

    def _mount(self, body: bytes) -> None:
        try:
            mount = Mount(pickle.loads(body))
            self._call_hook(mount.setup)
        except BaseException as error:
            self._channel.send(frames.MOUNT_FAILED, self._codec.error(error)[1])
        else:
            self._functions.mounts[mount.graph_id] = mount
            self._offspring.mark_mount()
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


def _signal_again(thread_id: int) -> None:
    time.sleep(RETRY_INTERRUPT_S)
    signal.pthread_kill(thread_id, frames.INTERRUPT_SIGNAL)
