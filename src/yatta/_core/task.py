"""A task, the handler that it calls, and the subsystem that the handler belongs to."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from math import inf
from typing import TYPE_CHECKING, Literal

from yatta._core.queue import KeyOrder, TaskQueue
from yatta._core.stats import HandlerStats

if TYPE_CHECKING:
    from yatta._core.batches import Membership
    from yatta._core.interface import Future, TaskObserver
    from yatta._core.pool import Pool, WorkerSlot
    from yatta._core.worker import Worker
    from yatta._wire.specs import MountSpec, Target
    from yatta._wire.values import Payload

OnTimeout = Literal["interrupt", "kill", "abandon"]
OnCrash = Literal["reject", "requeue"]
Order = Literal["adaptive", "fifo"]

# The most work that a one-task worker is sent before it needs it. This much hides a round trip.
PREFETCH_S = 0.002


@dataclass(frozen=True, slots=True)
class Policy:
    """A subsystem's options, with the runtime's filled in where it has none of its own."""

    timeout_ms: float = 30_000
    on_timeout: OnTimeout = "interrupt"
    kill_grace_ms: float = 500
    on_crash: OnCrash = "reject"
    order: Order = "adaptive"
    queue_timeout_ms: float = 0
    priority: int = 0
    max_queue: int | None = None
    on_cancel: OnTimeout | None = None  # None means as `on_timeout`
    retries: int = 0
    max_concurrency: int = 2**30


@dataclass(frozen=True, slots=True, eq=False)
class Batching:
    """The options of a batched handler. Calls batch together if they have the very same object."""

    max_size: int
    linger_ms: float
    split_on_failure: bool


Handlers = dict[str, Batching | None]  # by name


class SubsystemState:
    """A subsystem while it is in a pool: its policy, its queues and its handlers."""

    __slots__ = (
        "__weakref__", "batchings", "capacity", "handlers", "is_open", "key_order", "loading",
        "name", "overloaded_until", "policy", "pool", "queues", "spec", "waiting",
    )  # fmt: skip

    def __init__(self, name: str, policy: Policy, pool: Pool, spec: MountSpec) -> None:
        self.name = name
        self.policy = policy
        self.pool = pool
        self.spec = spec
        self.handlers: tuple[str, ...] = ()  # as reported by a worker that mounted it
        self.batchings: dict[str, Batching] = {}  # by handler
        self.queues: dict[tuple[object, ...], TaskQueue] = {}
        self.is_open = True  # to new calls; it closes when its removal begins
        self.key_order: KeyOrder | None = None
        self.waiting = 0  # tasks, in all of its queues
        self.overloaded_until = -inf  # until then, its stale tasks are passed over
        # How many more of its tasks workers may hold, counting those that are only prefetched.
        self.capacity = policy.max_concurrency
        # Tasks that have run, and whose outcomes the host has yet to load. See `Scheduler.hold`.
        self.loading: dict[Task, Callable[[], object]] = {}

    def queue(
        self,
        slot: WorkerSlot | None = None,
        priority: int | None = None,
        batching: Batching | None = None,
        is_for_jobs: bool = False,
        max_company: int | None = None,
    ) -> TaskQueue:
        """The queue for one slot or for any, with this priority or else the subsystem's.

        A batched handler has queues of its own, but not for one slot, where keys keep their order.
        Jobs have one too, so that they take turns with calls, unless they can batch with them.
        So do the suspects of a crash, for each limit on their company.
        """
        if priority is None:
            priority = self.policy.priority
        batching = None if slot else batching
        key = slot, priority, batching, is_for_jobs and not batching, max_company
        if (queue := self.queues.get(key)) is None:
            queue = self.queues[key] = TaskQueue(self, slot, priority, batching, max_company)
            self.pool.has_priorities |= priority != 0
            if slot is not None:
                for other in self.queues.values():
                    if other.slot is slot:  # if it lingers, this one's calls must not overtake it
                        self.pool.give_turn(other)
        return queue

    def note_timeout(self, task: Task, now: float) -> None:
        """A task that timed out after a long wait shows that more is offered than can be done."""
        waited_until = now if task.worker is None else task.worker.began_at(task)
        if self.policy.order == "adaptive" and task.is_stale(waited_until):
            # Under a slight overload such timeouts are irregular, so one deadline is too short.
            self.overloaded_until = max(self.overloaded_until, now + 2 * task.timeout_ms / 1000)

    def tasks(self) -> list[Task]:
        """Every task of this subsystem that a caller is waiting for."""
        sent = (task for worker in self.pool.workers for task in worker.tasks.values())
        held = (call for task in sent for call in task.calls())
        queued = (task for queue in self.queues.values() for task in queue.waiting())
        return [
            task
            for task in (*self.loading, *held, *queued)
            if task.future is not None and task.route.subsystem is self
        ]


class Route:
    """One handler of one subsystem, and how long it has been taking."""

    __slots__ = (
        "_for_chunks", "batching", "cost_s", "function", "handler", "queue", "sent_at", "stats",
        "subsystem", "target",
    )  # fmt: skip

    def __init__(
        self,
        subsystem: SubsystemState,
        handler: str,
        function: bytes | None = None,
        stats: HandlerStats | None = None,
        batching: Batching | None = None,
    ) -> None:
        self.subsystem = subsystem
        self.handler = handler
        self.function = function  # pickled; None if a worker finds the handler by its name
        self.target: Target = subsystem.name, handler, function
        self.stats = stats or HandlerStats()
        self.batching = batching
        self.queue = subsystem.queue(batching=batching)
        self.cost_s = PREFETCH_S  # a moving average of run times, which starts out as "slow"
        self.sent_at = -inf  # when a task of a series last went to a worker
        self._for_chunks: Route | None = None

    def for_chunks(self) -> Route:
        """The same handler, timed apart, since a chunk of a map takes longer than one call."""
        if self._for_chunks is None:
            self._for_chunks = Route(self.subsystem, self.handler, self.function, self.stats)
        return self._for_chunks

    def __str__(self) -> str:
        if self.subsystem.name == self.subsystem.pool.role:
            return self.handler  # the pool's default subsystem has no name that a user would know
        return f"{self.subsystem.name}.{self.handler}"


class Timing(Enum):
    """When a task's deadline starts to run."""

    FROM_CALL = auto()
    # For the items of a `map`, which are a series: from when it is sent to a worker. In the queue
    # it expires only if its series stops moving.
    IN_SERIES = auto()
    # From when it is sent to a worker. It never expires in the queue.
    FROM_SEND = auto()


FROM_CALL, IN_SERIES, FROM_SEND = Timing


class Task:
    """One call. It is queued while `worker` is None, and settled once `future` is None.

    A worker can hold a settled task: one that it is being asked to stop, or that was abandoned.
    """

    __slots__ = (
        "accepted_at", "attempt", "deadline", "future", "id", "key", "membership", "observer",
        "payload", "queue", "queue_timeout_ms", "retries", "route", "sent_at", "size_bytes",
        "stop_option", "timeout_ms", "timing", "worker",
    )  # fmt: skip

    # The core fills these in.
    id: int
    accepted_at: float
    deadline: float | None
    sent_at: float
    # These are set only if they are needed.
    key: int  # of a task for one slot
    membership: Membership  # of a call to a batched handler
    stop_option: Literal["on_timeout", "on_cancel"]  # which policy it is being stopped under

    def __init__(
        self, route: Route, payload: Payload, future: Future, timeout_ms: float, retries: int
    ) -> None:
        self.route = route
        self.queue = route.queue
        self.payload = payload
        self.size_bytes = 0  # of its arguments, unless they are too small to matter
        self.observer: TaskObserver | None = None
        self.future: Future | None = future
        self.timeout_ms = timeout_ms
        self.queue_timeout_ms: float = 0
        self.retries = retries
        self.timing = FROM_CALL
        self.attempt = 1
        self.worker: Worker | None = None

    def calls(self) -> list[Task]:
        """The calls that it stands for, while a worker holds it."""
        return [self]

    def release(self) -> None:
        self.worker = None

    def note_crash(self, suspects: int) -> None:
        """Its worker has died with it. This many calls may be at fault, or 0 if this one is not."""

    def prepare(self) -> bool:
        """Called just before a task is sent, unless it is timed from its call.

        A subclass can pickle its arguments this late, and so keep a long queue small. It returns
        False if its caller has cancelled it, and raises `PayloadError` if it cannot be sent.
        """
        return True

    def is_stale(self, now: float) -> bool:
        """Whether it has used half of a deadline that runs from its call."""
        is_timed = self.timing is FROM_CALL and self.timeout_ms > 0
        return is_timed and now - self.accepted_at >= self.timeout_ms / 2000

    def has_timed_out(self, now: float) -> bool:
        return self.future is None and self.deadline is not None and now >= self.deadline

    def is_overdue(self, now: float) -> bool:
        """Whether its `queue_timeout_ms` has passed, and it has never begun."""
        wait_s = self.queue_timeout_ms / 1000
        return wait_s > 0 and now >= self.accepted_at + wait_s and not self.started

    def extend_deadline(self, now: float) -> float | None:
        """The true deadline of a task that is not timed from its call, when an old one is due."""
        if self.started:
            pass
        elif self.timing is FROM_SEND:
            self.deadline = None  # it was revoked, and gets a new one when it is sent again
        else:
            # A task ahead of it may run to its deadline and then use its grace. Only a longer
            # gap than that, with a margin, shows that other work is holding the series up.
            timeout_s = self.timeout_ms / 1000
            grace_s = self.route.subsystem.policy.kill_grace_ms / 1000
            self.deadline = min(now + timeout_s, self.route.sent_at + 2 * timeout_s + grace_s)
        return self.deadline

    @property
    def started(self) -> bool:
        """Whether the handler may have run. Exact once the worker's tasks have been revoked."""
        return self.worker is not None or self.attempt > 1 or self in self.route.subsystem.loading
