"""Translates between the core, which speaks of tasks, and one worker, which speaks in frames."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice
from pickle import dumps, loads
from time import monotonic

from yatta._core.core import Core
from yatta._core.interface import Exit, Usage
from yatta._core.task import SubsystemState, Task
from yatta._core.worker import Worker
from yatta._launch.interface import Process
from yatta._wire import exceptions, frames, records, values
from yatta._wire.frames import RAISED, RESULT, Frame, encode
from yatta._wire.shared_buffers import SharedBuffer
from yatta._wire.specs import Levels
from yatta._wire.values import PROTOCOL, unpack
from yatta.runtime._submit.observer import log_record

_log = logging.getLogger("yatta")

# This many replies in one read suggest many callers, each of which is about to call again.
_MANY_REPLIES = 4


class WorkerLink:
    """The core's `Link`, and the launcher's `Watcher`."""

    process: Process

    def __init__(
        self, core: Core, worker: Worker, dispatch: Callable[[], None], on_gone: Callable[[], None]
    ) -> None:
        self._core = core
        self._worker = worker
        self._dispatch = dispatch
        self._on_gone = on_gone
        self._trusted = True  # until it sends something that breaks the protocol
        self._buffers_sent = 0  # for the batch that is being encoded
        self._levels: Levels | None = None  # the host's log levels, as the worker last heard them

    # From the core to the worker.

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
                self._share(task.payload) if type(task.payload) is SharedBuffer else task.payload,
                task.deadline,
                task.attempt,
                task.observer and task.observer.extras,
            )
            for task in tasks
        ]
        frame = encode(frames.RUN, dumps(requests, PROTOCOL), self._buffers_sent)
        self.process.send(frame, len(requests))

    def revoke(self) -> int | None:
        return self.process.revoke()

    def ping(self) -> None:
        self.process.send(encode(frames.PING))

    def mount(self, subsystem: SubsystemState) -> None:
        self._send_levels()
        self.process.send(encode(frames.MOUNT, dumps(subsystem.spec, PROTOCOL)))
        # The import may set levels of its own. Sending the host's again puts them back on top.
        self._levels = None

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

    def usage(self) -> Usage | None:
        usage = self.process.usage()
        return usage and Usage(*usage)

    def poll(self) -> None:
        self.process.poll()

    def stop(self) -> None:
        self.process.send(encode(frames.STOP))

    def kill(self) -> None:
        self.process.kill()

    def _share(self, buffer: SharedBuffer) -> bytes | None:
        """Send the buffer's descriptor and return None, or failing that, return its contents."""
        if not self.process.send_buffer(buffer):
            return bytes(buffer)
        self._buffers_sent += 1
        return None

    def _send_levels(self) -> None:
        self._levels = records.host_levels()
        self.process.send(encode(frames.LEVELS, dumps(self._levels)))

    # From the worker to the core.

    def on_frames(self, received: list[Frame]) -> None:
        """Results and exceptions are handled here, and every other kind in `_on_other_frame`."""
        if not self._trusted:
            return
        worker, scheduler = self._worker, self._core.scheduler
        held, finish, settle = worker.tasks.get, scheduler.finish, scheduler.settle
        # A one-task worker must answer in the order in which it was asked.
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
                    pass  # nobody is waiting for it any more
                elif kind == RESULT:
                    result = unpack(packed)
                else:
                    error = exceptions.unpack(body)
            except KeyboardInterrupt:
                raise
            except BaseException as cause:
                what = f"The result of {task.route}"
                error = values.cannot_cross(what, "unpickled in the host", cause)
            if task.worker is not worker:  # that code revoked it, so it had never been claimed
                self.on_garbage(f"a reply for task {task_id}, which it had not begun")
                return
            if finish(worker, task, began_at, seconds):
                settle(task, "ok" if error is None else "error", result, error)
            if task.observer is not None:
                task.observer.on_release(began_at)
        self._core.after_replies(worker, monotonic())
        self._dispatch()
        if len(received) >= _MANY_REPLIES:
            scheduler.dispatch_soon()  # so that the callers' next calls share one write

    def _on_other_frame(self, kind: int, task: Task | None, body: bytes) -> bool:
        """Says whether the frame made sense."""
        core, worker = self._core, self._worker
        observer = task and task.observer
        if kind == frames.ITEM and task and observer and observer.extras.streams:
            packed = body or self.process.receive_buffer()
            task.retries = 0  # to run it again after a crash would repeat its items
            if task.future is not None:
                observer.on_item(packed)
        elif kind == frames.LOG:
            (observer.on_log if observer else log_record)(body)
        elif kind == frames.PROGRESS:
            if task and task.future is not None and observer:
                observer.on_progress(body)
        elif kind == frames.PONG:
            core.pong(worker)
        elif kind == frames.OVER_MEMORY_LIMIT:
            if worker.in_service:
                _log.info("%s has passed max_worker_memory_mb, and retires.", worker)
            core.over_memory_limit(worker, monotonic())
        elif kind in (frames.MOUNTED, frames.MOUNT_FAILED):
            try:
                outcome = tuple(loads(body)) if kind == frames.MOUNTED else exceptions.unpack(body)
            except Exception:
                return False
            core.mounted(worker, outcome, monotonic())
        else:
            return False
        return True

    def on_revoked(self, count: int) -> None:
        now = monotonic()
        self._core.revoked(self._worker, count, now)
        self._core.after_replies(self._worker, now)
        self._dispatch()

    def on_garbage(self, what: str) -> None:
        self._trusted = False
        self._core.protocol_error(self._worker, what, monotonic())
        self._dispatch()

    def on_channel_closed(self) -> None:
        self._core.channel_closed(self._worker, monotonic())

    def on_exit(
        self, code: int | None, signal: int | None, stack: str | None, trouble: str | None
    ) -> None:
        worker = self._worker
        for task in worker.tasks.values():
            if task.observer is not None:
                task.observer.on_release(worker.began_at(task))
        self._core.exited(worker, Exit(code, signal, stack, trouble), monotonic())
        self._on_gone()
