"""The one interface through which everything above this package drives a runtime.

`Executor`, `testing`, jobs, the middleware and the admin port use the names in `__all__`, and
nothing deeper.
"""

from __future__ import annotations

from yatta._core.stats import OTHER
from yatta._launch.local import LocalWorkers
from yatta.runtime._api.reader import ReaderScope
from yatta.runtime._config.settings import Settings
from yatta.runtime._jobs import HandlerCapacity, JobRunner, find_ref
from yatta.runtime._lifecycle import Lifecycle
from yatta.runtime._loop_thread import LoopThread
from yatta.runtime._observe.report import BOUNDS_MS, MAX_INCIDENTS, documented
from yatta.runtime._run.entrypoint import adopt_profiled_script, refuse_during_script_import
from yatta.runtime._run.session import exclusive_listeners
from yatta.runtime._runtime import Runtime
from yatta.runtime._status import RuntimeStatus
from yatta.runtime._submit.job_run import JobRequest, JobRun
from yatta.runtime._submit.router import Ref
from yatta.runtime._submit.thread_call import ExecutorCalls

__all__ = [
    "BOUNDS_MS",
    "MAX_INCIDENTS",
    "OTHER",
    "ExecutorCalls",
    "HandlerCapacity",
    "JobRequest",
    "JobRun",
    "JobRunner",
    "Lifecycle",
    "LocalWorkers",
    "LoopThread",
    "ReaderScope",
    "Ref",
    "Settings",
    "adopt_profiled_script",
    "documented",
    "exclusive_listeners",
    "find_ref",
    "job_runner_of",
    "lifecycle_of",
    "refuse_during_script_import",
    "status_of",
]


def lifecycle_of(runtime: Runtime) -> Lifecycle:
    return runtime._lifecycle


def status_of(runtime: Runtime) -> RuntimeStatus:
    return runtime._status


def job_runner_of(runtime: Runtime) -> JobRunner:
    return JobRunner(runtime._lifecycle)
