"""All that the core knows of the world. None of these calls may call back into the core."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    from yatta._core.task import SubsystemState, Task
    from yatta._core.worker import Worker


class Future(Protocol):
    def done(self) -> bool: ...
    def set_result(self, result: Any, /) -> None: ...
    def set_exception(self, error: BaseException, /) -> None: ...


class Link(Protocol):
    """The way to one worker. Orders arrive in the order given."""

    @property
    def pid(self) -> int | None: ...

    @property
    def lag_s(self) -> float:
        """How long a round trip may take when all is well."""

    def send(self, tasks: Sequence[Task]) -> None: ...

    def revoke(self) -> int | None:
        """Take back every task that has not begun, atomically: the last so many sent.

        A distant worker that is alive gives None, and the count comes to `Core.recalled`.
        After taking any back, send no more until the worker has answered a later `ping`.
        """

    def ping(self) -> None: ...
    def mount(self, subsystem: SubsystemState) -> None: ...
    def unmount(self, subsystem: SubsystemState) -> None: ...
    def interrupt(self, task: Task) -> None: ...
    def request_stack(self) -> None: ...

    def stop(self) -> None:
        """Ask the worker to run its teardown hooks and exit."""

    def kill(self) -> None:
        """End the worker. An exit is always reported afterwards, and soon."""


@dataclass(frozen=True, slots=True)
class Exit:
    """How a worker ended, as far as is known."""

    code: int | None = None
    signal: int | None = None
    stack: str | None = None
    trouble: str | None = None  # what went wrong outside the process: "could not be started: ..."


@dataclass(frozen=True, slots=True)
class WorkerIncident:
    kind: Literal["crash", "kill", "failed_mount"]
    worker_id: str
    cause: str
    stack: str | None


class Host(Protocol):
    def spawn(self, worker: Worker) -> Link:
        """Start a process. A failure to start is reported later, as an exit."""

    def wake_at(self, when: float) -> None:
        """Call `Core.tick` at this time, instead of at any time asked for before."""

    def defer(self) -> None:
        """Call `Core.dispatch` when the callers that are running now have had their turn."""

    def idle(self) -> None:
        """The last active task has just ended."""

    def report(self, incident: WorkerIncident) -> None: ...
