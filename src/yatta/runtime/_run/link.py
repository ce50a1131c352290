"""Translates between the core, which speaks of tasks, and a worker, which speaks in frames."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice
from pickle import dumps, loads
from time import monotonic
from typing import Any

from yatta._core.core import Core
from yatta._core.interface import Exit
from yatta._core.task import SubsystemState, Task
from yatta._core.worker import Worker
from yatta._launch.interface import Process
from yatta._wire import exceptions, frames, records, values
from yatta._wire.frames import RAISED, RESULT, Frame, encode
from yatta._wire.shared_buffers import SharedBuffer
from yatta._wire.specs import Levels
from yatta._wire.values import PROTOCOL, unpack
from yatta.runtime._submit.call import tell

_log = logging.getLogger("yatta")

_CROWD = 4


class WorkerLink:
    """The core's `Link`, and the launcher's `Watcher`."""

    process: Process

    def __init__(
        self, core: Core, worker: Worker, on_events: Callable[[], None], on_gone: Callable[[], None]
    ) -> None:
        self._core = core
        self._worker = worker
        self._on_events = on_events
        self._on_gone = on_gone
        self._trusted = True
        self._buffers_sent = 0
        self._levels: Levels | None = None  # as the worker knows them

    @property
    def pid(self) -> int | None:
        return self.process.pid

    @property
    def lag_s(self) -> float:
        return self.process.lag_s

    def send(self, tasks: Sequence[Task]) -> None:
        if records.host_levels() is not self._levels:
            self._send_levels()
        self._buffers_sent = 0
        requests = [
            (
                task.id,
                task.route.target,
                self._post(task.payload) if type(task.payload) is SharedBuffer else task.payload,
                task.deadline,
                task.attempt,
                task.observers and task.observers.extras,
            )
            for task in tasks
        ]
        frame = encode(frames.RUN, dumps(requests, PROTOCOL), self._buffers_sent)
        self.process.send(frame, len(requests))

    def _post(self, shared_buffer: SharedBuffer) -> bytes | None:
        if not self.process.send_buffer(shared_buffer):
            return bytes(shared_buffer)
        self._buffers_sent += 1
        return None

    def _send_levels(self) -> None:
        self._levels = records.host_levels()
        self.process.send(encode(frames.LEVELS, dumps(self._levels)))

    def revoke(self) -> int | None:
        return self.process.revoke()

    def ping(self) -> None:
        self.process.send(encode(frames.PING))

    def mount(self, subsystem: SubsystemState) -> None:
        self._send_levels()
        self.process.send(encode(frames.MOUNT, dumps(subsystem.spec, PROTOCOL)))
        self._levels = None  # the import may set levels of its own, and the host's come first

    def unmount(self, subsystem: SubsystemState) -> None:
        self.process.send(encode(frames.UNMOUNT, subsystem.name.encode()))

    def credit(self, task: Task, weight: int) -> None:
        self.process.send(encode(frames.CREDIT, weight.to_bytes(8) if weight else b"", task.id))

    def interrupt(self, task: Task) -> None:
        if self._worker.multitask:
            self.process.send(encode(frames.CANCEL, task_id=task.id))
        else:
            self.process.interrupt(task.id)

    def request_stack(self) -> None:
        self.process.request_stack()

    def stop(self) -> None:
        self.process.send(encode(frames.STOP))

    def kill(self) -> None:
        self.process.kill()

    def on_frames(self, received: list[Frame]) -> None:
        if not self._trusted:
            return
        worker, scheduler = self._worker, self._core.scheduler
        held, finish, settle = worker.tasks.get, scheduler.finish, scheduler.settle
        # A one-task worker answers in the order that it was asked.
        due = None if worker.multitask else deque(islice(worker.tasks, len(received)))
        for kind, task_id, began_at, seconds, body in received:
            task = held(task_id)
            if task is None or (kind != RESULT and kind != RAISED):
                if not self._on_other_frame(kind, task, body):
                    self.on_garbage(f"a frame that makes no sense (kind {kind}, task {task_id})")
                    return
                continue
            if due is not None and not (due and due.popleft() == task_id):
                self.on_garbage(f"a reply for task {task_id}, out of turn")
                return
            # Unpickling can run any code, even a `cancel`, so it comes before any bookkeeping.
            result, error = None, None
            packed = body or self.process.receive_buffer()
            try:
                if task.future is None:
                    pass
                elif kind == RESULT:
                    result = unpack(packed)
                else:
                    error = exceptions.unpack(body)
            except KeyboardInterrupt:
                raise
            except BaseException as cause:
                what = f"The result of {task.route}"
                error = values.cannot_cross(what, "unpickled in the host", cause)
            if task.worker is not worker:  # it had not claimed the task, and has just lost it
                self.on_garbage(f"a reply for task {task_id}, which it had not begun")
                return
            if finish(worker, task, began_at, seconds):
                settle(task, "ok" if error is None else "error", result, error)
            if task.observers is not None:
                task.observers.on_release(began_at)
        self._core.heard(worker, monotonic())
        self._on_events()
        if len(received) >= _CROWD:
            scheduler.dispatch_soon()  # those who wake will call again, and one write will do

    def _on_other_frame(self, kind: int, task: Task | None, body: bytes) -> bool:
        """Says whether the frame made sense."""
        core, worker = self._core, self._worker
        observers = task and task.observers
        hear = observers.hear if observers else tell
        if kind == frames.ITEM and task and observers and observers.stream:
            packed = body or self.process.receive_buffer()
            task.retries = 0  # to begin again would repeat items
            if task.future is not None:
                observers.stream._put(packed)
        elif kind == frames.LOG:
            hear(_handle_record, body)
        elif kind == frames.PROGRESS:
            if task and task.future is not None and observers and observers.on_progress:
                hear(_report_progress, observers.on_progress, body)
        elif kind == frames.PONG:
            core.pong(worker)
        elif kind == frames.OVER_MEMORY_LIMIT:
            if not worker.over_memory_limit:
                _log.info("%s has passed max_worker_memory_mb, and retires.", worker)
            core.over_memory_limit(worker)
        elif kind in (frames.MOUNTED, frames.MOUNT_FAILED):
            try:
                handlers = tuple(loads(body)) if kind == frames.MOUNTED else None
                error = exceptions.unpack(body) if handlers is None else None
            except Exception:
                return False
            core.mounted(worker, handlers, error, monotonic())
        else:
            return False
        return True

    def on_revoked(self, count: int) -> None:
        now = monotonic()
        self._core.revoked(self._worker, count, now)
        self._core.heard(self._worker, now)
        self._on_events()

    def on_garbage(self, what: str) -> None:
        self._trusted = False
        self._core.garbled(self._worker, what, monotonic())
        self._on_events()

    def on_channel_closed(self) -> None:
        self._core.channel_closed(self._worker, monotonic())

    def on_exit(
        self, code: int | None, signal: int | None, stack: str | None, trouble: str | None
    ) -> None:
        worker = self._worker
        for task in worker.tasks.values():
            if task.observers is not None:
                task.observers.on_release(worker.began_at(task))
        self._core.exited(worker, Exit(code, signal, stack, trouble), monotonic())
        self._on_gone()


def _handle_record(body: bytes) -> None:
    record = records.unpack(body)
    logger = logging.getLogger(record.name)
    if logger.isEnabledFor(record.levelno):
        logger.handle(record)


def _report_progress(on_progress: Callable[..., Any], body: bytes) -> None:
    on_progress(*loads(body))
