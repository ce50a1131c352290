"""Translates between the core, which speaks of tasks, and a worker, which speaks in frames."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pickle import dumps, loads
from time import monotonic

from yatta._core.core import Core
from yatta._core.port import Exit
from yatta._core.task import Subsystem, Task
from yatta._core.worker import Worker
from yatta._launch.interface import Process
from yatta._wire import exceptions, frames, values
from yatta._wire.frames import RAISED, RESULT, Frame, encode
from yatta._wire.parcels import Parcel
from yatta._wire.values import PROTOCOL, unpack


class WorkerLink:
    """The core's `Link`, and the launcher's `Watcher`."""

    process: Process

    def __init__(
        self, core: Core, worker: Worker, on_news: Callable[[], None], on_gone: Callable[[], None]
    ) -> None:
        self._core = core
        self._worker = worker
        self._on_news = on_news
        self._on_gone = on_gone
        self._trusted = True
        self._parcels_sent = 0

    @property
    def pid(self) -> int | None:
        return self.process.pid

    def send(self, tasks: Sequence[Task]) -> None:
        self._parcels_sent = 0
        orders = [
            (task.id, task.route.target, p if type(p := task.payload) is bytes else self._post(p))
            for task in tasks
        ]
        frame = encode(frames.RUN, dumps(orders, PROTOCOL), self._parcels_sent)
        self.process.send(frame, len(orders))

    def _post(self, parcel: Parcel) -> bytes | None:
        if not self.process.send_parcel(parcel):
            return bytes(parcel)
        self._parcels_sent += 1
        return None

    def recall(self) -> int:
        return self.process.recall()

    def ping(self) -> None:
        self.process.send(encode(frames.PING))

    def mount(self, subsystem: Subsystem) -> None:
        self.process.send(encode(frames.MOUNT, dumps(subsystem.spec, PROTOCOL)))

    def unmount(self, subsystem: Subsystem) -> None:
        self.process.send(encode(frames.UNMOUNT, subsystem.name.encode()))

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
        held, finish, settle = worker.tasks, scheduler.finish, scheduler.settle
        for kind, task_id, seconds, body in received:
            if (kind != RESULT and kind != RAISED) or task_id not in held:
                if not self._on_other_frame(kind, body):
                    self.on_garbage(f"a frame that nobody asked for (kind {kind}, task {task_id})")
                    return
                continue
            # Unpickling can run any code, even a `cancel`, so it comes before any bookkeeping.
            result, error = None, None
            packed = body or self.process.receive_parcel()
            try:
                if held[task_id].future is None:
                    pass
                elif kind == RESULT:
                    result = unpack(packed)
                else:
                    error = exceptions.unpack(body)
            except KeyboardInterrupt:
                raise
            except BaseException as cause:
                what = f"The result of {held[task_id].route}"
                error = values.cannot_cross(what, "unpickled in the host", cause)
            if task := finish(worker, task_id, seconds):
                settle(task, result, error)
        self._core.heard(worker, monotonic())
        self._on_news()

    def _on_other_frame(self, kind: int, body: bytes) -> bool:
        if kind == frames.PONG:
            self._core.pong(self._worker)
            return True
        if kind == frames.HEAVY:
            self._core.heavy(self._worker)
            return True
        try:
            handlers = loads(body) if kind == frames.MOUNTED else None
            error = exceptions.unpack(body) if kind == frames.MOUNT_FAILED else None
        except Exception:
            return False
        if handlers is None and error is None:
            return False
        self._core.mounted(self._worker, handlers, error, monotonic())
        return True

    def on_garbage(self, what: str) -> None:
        self._trusted = False
        self._core.garbled(self._worker, what, monotonic())
        self._on_news()

    def on_channel_closed(self) -> None:
        self._core.channel_closed(self._worker, monotonic())

    def on_exit(
        self, code: int | None, signal: int | None, stack: str | None, trouble: str | None
    ) -> None:
        self._core.exited(self._worker, Exit(code, signal, stack, trouble), monotonic())
        self._on_gone()
