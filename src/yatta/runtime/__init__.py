"""The host's side of Yatta: the public names, which `yatta` re-exports, and what serves them.

A call passes through `_api` or `_blocking`, then `_submit`, then the core, then `_run`. `_config`
holds options, and `_observe` reports. `_lifecycle` starts and stops a `_runtime`, and `_status` and
`_jobs` are what an admin port and a job queue ask of one. `_bridge` and `_loop_thread` find or make
the loop for code that has none, and `_share` makes a `Shared`. Other packages may use these public
names and `_control`, and nothing else.

It may import `_core`, `_launch`, `_wire` and `_task_context`.
"""

from yatta._batched import batched
from yatta._errors import (
    HandlerNotFoundError,
    MemoryLimitError,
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
from yatta._task_context import current_task, current_worker, progress
from yatta._wire.segments import Shared
from yatta.runtime._config.subsystem import Subsystem, define_subsystem
from yatta.runtime._observe.metrics import Metrics
from yatta.runtime._observe.snapshots import Health, Topology
from yatta.runtime._runtime import Runtime, create_runtime
from yatta.runtime._share import share
from yatta.runtime._submit.router import ref

__all__ = [
    "HandlerNotFoundError",
    "Health",
    "MemoryLimitError",
    "Metrics",
    "MountError",
    "PayloadError",
    "QueueFullError",
    "RemoteError",
    "Runtime",
    "RuntimeClosedError",
    "Shared",
    "Subsystem",
    "TaskInterrupted",
    "TaskTimeoutError",
    "Topology",
    "WorkPausedError",
    "WorkerCrashError",
    "YattaError",
    "batched",
    "create_runtime",
    "current_task",
    "current_worker",
    "define_subsystem",
    "progress",
    "ref",
    "share",
]
