"""A call, and where it is going."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from math import inf
from typing import TYPE_CHECKING, Any, Literal

from yatta._core.stats import HandlerStats

if TYPE_CHECKING:
    from yatta._core.interface import Future
    from yatta._core.pool import Pool, WorkerSlot
    from yatta._core.worker import Worker

OnTimeout = Literal["interrupt", "kill", "abandon"]
OnCrash = Literal["reject", "requeue"]

# A one-task worker is sent this much work ahead, at the most. Enough to hide a round trip.
PREFETCH_S = 0.002


@dataclass(frozen=True, slots=True)
class Policy:
    timeout_ms: float = 30_000
    on_timeout: OnTimeout = "interrupt"
    kill_grace_ms: float = 500
    on_crash: OnCrash = "reject"
    retries: int = 0
    max_concurrency: int = 2**30


class TaskQueue:
    """One subsystem's queue: for any worker of its pool, or for one slot alone."""

    __slots__ = ("dropped", "has_turn", "slot", "subsystem", "tasks", "turns")

    def __init__(self, subsystem: SubsystemState, slot: WorkerSlot | None) -> None:
        self.subsystem = subsystem
        self.slot = slot
        self.tasks: deque[Task] = deque()
        self.dropped = 0  # settled tasks that are still in the queue
        self.turns: deque[TaskQueue] = (slot or subsystem.pool).turns
        self.has_turn = False  # whether it is in `turns`


class SubsystemState:
    """A share of a pool, with its own queues and policy."""

    __slots__ = ("handlers", "name", "policy", "pool", "queues", "room", "spec")

    def __init__(self, name: str, policy: Policy, pool: Pool, spec: Any = None) -> None:
        self.name = name
        self.policy = policy
        self.pool = pool
        self.spec = spec  # what a worker must mount
        self.handlers: Any = ()  # what a worker found when it mounted the spec
        self.queues = {slot: TaskQueue(self, slot) for slot in (None, *pool.slots)}
        self.room = policy.max_concurrency  # less what workers hold, whether begun or sent ahead

    def tasks(self) -> list[Task]:
        """Every task of this subsystem that a caller is waiting for."""
        held = (task for worker in self.pool.workers for task in worker.tasks.values())
        queued = (task for queue in self.queues.values() for task in queue.tasks)
        return [
            task
            for task in (*held, *queued)
            if task.future is not None and task.route.subsystem is self
        ]


class Route:
    """One handler of one subsystem, and how long it has been taking."""

    __slots__ = ("cost_s", "handler", "queue", "sent_at", "stats", "subsystem", "target")

    def __init__(
        self,
        subsystem: SubsystemState,
        handler: str,
        target: Any = None,
        stats: HandlerStats | None = None,
    ) -> None:
        self.subsystem = subsystem
        self.handler = handler
        self.target = target  # how a worker finds the function
        self.stats = stats or HandlerStats()
        self.queue = subsystem.queues[None]
        self.cost_s = PREFETCH_S  # slow until shown to be quick
        self.sent_at = -inf  # when a patient task last went to a worker

    def __str__(self) -> str:
        if self.subsystem.name == self.subsystem.pool.role:
            return self.handler  # a loose function
        return f"{self.subsystem.name}.{self.handler}"


class Task:
    """Queued while `worker` is None, and settled once `future` is None.

    A worker can hold a settled task: one that it is being asked to stop, or that was abandoned.
    """

    __slots__ = (
        "attempt",
        "deadline",
        "deadline_from_send",
        "dispatched_at",
        "future",
        "id",
        "observers",
        "payload",
        "queue",
        "retries",
        "route",
        "sent_at",
        "timeout_ms",
        "worker",
    )  # fmt: skip

    # The core fills these in.
    id: int
    dispatched_at: float
    deadline: float | None
    sent_at: float

    def __init__(
        self, route: Route, payload: Any, future: Future, timeout_ms: float, retries: int
    ) -> None:
        self.route = route
        self.queue = route.queue
        self.payload = payload
        self.observers: Any = None  # like the payload, none of the core's business
        self.future: Future | None = future
        self.timeout_ms = timeout_ms
        self.retries = retries
        self.deadline_from_send = (
            False  # one of a series, whose wait behind its own kind is not its fault
        )
        self.attempt = 1
        self.worker: Worker | None = None

    def restart_clock(self, now: float) -> None:
        """A patient task's deadline runs from when it is sent."""
        self.route.sent_at = now
        if self.timeout_ms and self.attempt == 1:
            self.deadline = now + self.timeout_ms / 1000

    def postpone(self, now: float) -> float:
        """When to look again at a patient task. In a queue it lasts while its kind are moving."""
        assert self.deadline is not None
        if not self.started:
            timeout_s = self.timeout_ms / 1000
            grace_s = self.route.subsystem.policy.kill_grace_ms / 1000
            self.deadline = min(now + timeout_s, self.route.sent_at + 2 * timeout_s + grace_s)
        return self.deadline

    @property
    def started(self) -> bool:
        """Whether the handler may have run. Exact once the worker's tasks have been recalled."""
        return self.worker is not None or self.attempt > 1
