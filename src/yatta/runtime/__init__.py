"""The runtime's public names. `yatta` re-exports them."""

from yatta._desk import current_task, progress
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
from yatta.runtime._metrics import Metrics
from yatta.runtime._router import ref
from yatta.runtime._runtime import Runtime, create_runtime
from yatta.runtime._snapshots import Health, Topology
from yatta.runtime._subsystem import Subsystem, define_subsystem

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
