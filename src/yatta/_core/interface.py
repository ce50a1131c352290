"""All that the core knows of the world. None of these methods may call back into the core."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

if TYPE_CHECKING:
    from yatta._core.task import SubsystemState, Task
    from yatta._core.worker import Worker
    from yatta._wire.specs import Extras
    from yatta._wire.values import Packed


class Future(Protocol):
    """Where an outcome is delivered. One that is `done` already has been cancelled."""

    def done(self) -> bool: ...
    def set_result(self, result: object, /) -> None: ...
    def set_exception(self, error: BaseException, /) -> None: ...


class TaskObserver(Protocol):
    """Receives what a task produces besides its outcome. Most tasks have none."""

    @property
    def extras(self) -> Extras:
        """Tells the worker which of these events are wanted."""

    def on_item(self, item: Packed) -> None: ...
    def on_progress(self, body: bytes) -> None: ...
    def on_log(self, body: bytes) -> None: ...

    def on_release(self, worker_id: str, began_at: float) -> None:
        """The worker has finished with the task, or has died."""


class Link(Protocol):
    """The connection to one worker. Requests arrive in the order in which they were made."""

    @property
    def pid(self) -> int | None: ...

    @property
    def lag_s(self) -> float:
        """How long a round trip may take when all is well."""

    def send(self, tasks: Sequence[Task]) -> None: ...

    def revoke(self) -> int | None:
        """Atomically take back every task that has not begun, and return how many that is.

        They are always the last ones sent. A living worker on another machine returns None, and its
        count comes later, to `Core.revoked`. After taking any back, send no more tasks until the
        worker has answered a `ping`: only then has it skipped the requests that were revoked.
        """

    def ping(self) -> None: ...
    def mount(self, subsystem: SubsystemState) -> None: ...
    def unmount(self, subsystem: SubsystemState) -> None: ...
    def interrupt(self, task: Task) -> None: ...
    def request_stack(self) -> None: ...

    def request_live_stacks(self) -> None:
        """Ask where its tasks are, without disturbing them. Only if it `has_live_stacks`."""

    def credit(self, task: Task, weight: int) -> None:
        """Tell a stream how much its reader has taken. A weight of 0 says that it has left."""

    def usage(self) -> Usage | None:
        """What the process is using, if that is known without asking it."""

    def poll(self) -> None:
        """Deliver now whatever the worker has already sent. The core itself never calls this."""

    def stop(self) -> None:
        """Ask the worker to run its teardown hooks and exit."""

    def kill(self) -> None:
        """End the worker. An exit is always reported afterwards, and soon."""

    def kill_now(self) -> None:
        """Any thread: kill a worker on this machine. The core itself never calls this."""


class Usage(NamedTuple):
    memory_bytes: int
    cpu_s: float


class MemoryExcess(NamedTuple):
    limit_mb: int
    used_mb: int


@dataclass(frozen=True, slots=True)
class Exit:
    """How a worker ended, as far as is known."""

    code: int | None = None
    signal: int | None = None
    stack: str | None = None
    trouble: str | None = None  # what went wrong outside the process: "could not be started: ..."
    memory: MemoryExcess | None = None  # if it was killed for passing `hard_memory_limit_mb`


@dataclass(frozen=True, slots=True)
class WorkerIncident:
    kind: Literal["crash", "kill", "failed_mount"]
    worker_id: str
    cause: str
    stack: str | None
    subsystem: str | None = None
    handler: str | None = None
    is_over_memory: bool = False


class Host(Protocol):
    """What the core asks of whoever runs it: processes, one timer and a log."""

    def spawn(self, worker: Worker) -> Link:
        """Start a process. A failure to start is reported later, as an exit."""

    def wake_at(self, when: float) -> None:
        """Call `Core.tick` at this time, instead of at any time asked for before."""

    def defer(self) -> None:
        """Call `Core.dispatch` once the callers that are running now have yielded."""

    def idle(self) -> None:
        """The last active task has just ended."""

    def report(self, incident: WorkerIncident) -> None: ...
