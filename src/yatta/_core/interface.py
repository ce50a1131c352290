"""What the core asks of whoever runs it, and is told of an exit."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from yatta._core.link import Link
from yatta._core.model import SubsystemState, Task, Worker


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


class Environment(Protocol):
    """Processes, one timer and a log.

    None of these methods may call back into the core.
    """

    def spawn(self, worker: Worker) -> Link[Task, SubsystemState]:
        """Start a process. A failure to start is reported later, as an exit."""

    def wake_at(self, when: float) -> None:
        """Call `Core.tick` at this time, instead of at any time asked for before."""

    def defer(self) -> None:
        """Call `Core.dispatch` once the callers that are running now have yielded."""

    def idle(self) -> None:
        """The last active task has just ended."""

    def report(self, incident: WorkerIncident) -> None: ...
