"""What the one-task worker (serial.py) and the many-task worker (multitask.py) both have."""

from __future__ import annotations

import _thread
from abc import ABC, abstractmethod
from collections.abc import Awaitable
from contextvars import Context

from yatta import _django_tests
from yatta._task_context import TaskContext, current_context
from yatta._wire import frames, stacks
from yatta._wire.framing import Frame
from yatta._wire.handlers import Function
from yatta._wire.specs import WorkerSpec
from yatta._worker import logs
from yatta._worker.calls import Codec
from yatta._worker.channel import Channel
from yatta._worker.memory import MemoryLimit
from yatta._worker.mounts import MountManager
from yatta._worker.pins import pins
from yatta._worker.variables import BaseVariables

# How long to wait before trying again, when an interrupt finds the thread in Yatta's own code.
RETRY_INTERRUPT_S = 0.001


class BaseWorker(ABC):
    def __init__(self, spec: WorkerSpec, channel: Channel) -> None:
        self.reports_stacks = False
        self.task_context = TaskContext(spec.worker, channel.send)
        current_context.set(self.task_context)
        self.variables = BaseVariables()
        self._channel = channel
        self._codec = Codec(spec.max_payload_bytes)
        self._memory_limit = MemoryLimit(spec.max_memory_bytes) if spec.max_memory_bytes else None
        self._mounts = MountManager(channel, self._codec, self.variables, self._call_hook)
        self._thread_id = _thread.get_ident()

    @abstractmethod
    def serve(self) -> None:
        """Handle frames until the host sends STOP, and then run the teardown hooks."""

    @abstractmethod
    def locate_tasks(self) -> dict[int, str]:
        """Any thread: the stacks of the oldest running tasks, by their ids."""

    @abstractmethod
    def _call_hook(self, hook: Function, context: Context) -> Awaitable[None] | None:
        """Call a setup or teardown hook, which may be `async def`."""

    def _update(self, frame: Frame) -> None:
        """Handle the frames that only bring the worker up to date, and ignore any other."""
        if frame.kind == frames.LEVELS:
            logs.apply_levels(frame.body)
        elif frame.kind == frames.DJANGO_TESTS:
            _django_tests.block_databases()
        elif frame.kind == frames.PINS:
            pins.update(frame.body)

    def _report_interrupted(self, task_id: int, stack: str) -> None:
        self._channel.send(frames.STACKS, stacks.encode({task_id: stack}), task_id)
