"""The runtime's public names. `yatta` re-exports them."""

from yatta._errors import (
    HandlerNotFoundError,
    MountError,
    PayloadError,
    QueueFullError,
    RemoteError,
    RuntimeClosedError,
    TaskInterrupted,
    TaskTimeoutError,
    WorkerCrashError,
    WorkPausedError,
    YattaError,
)
from yatta._task_context import current_task, progress
from yatta.runtime._api.runtime import Runtime, create_runtime
from yatta.runtime._config.subsystem import Subsystem, define_subsystem
from yatta.runtime._observe.metrics import Metrics
from yatta.runtime._observe.snapshots import Health, Topology
from yatta.runtime._submit.router import ref

__all__ = [
    "HandlerNotFoundError",
    "Health",
    "Metrics",
    "MountError",
    "PayloadError",
    "QueueFullError",
    "RemoteError",
    "Runtime",
    "RuntimeClosedError",
    "Subsystem",
    "TaskInterrupted",
    "TaskTimeoutError",
    "Topology",
    "WorkPausedError",
    "WorkerCrashError",
    "YattaError",
    "create_runtime",
    "current_task",
    "define_subsystem",
    "progress",
    "ref",
]
