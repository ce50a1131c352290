"""The records that the rest of the core works on. They are together because each refers to others.

    Pool ─► WorkerSlot ─► Worker ─► Task ─► Route ─► SubsystemState ─► TaskQueue ─► Task

Only the core writes their fields, once a task has been accepted.
"""

from __future__ import annotations

import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import TYPE_CHECKING, Literal, NamedTuple

from yatta._core import states
from yatta._core.link import CallFuture, Link, TaskObserver
from yatta._core.policy import FROM_CALL, MAX_RETRIES, PREFETCH_S, Batching, Policy, Role
from yatta._core.queue import KeyOrder, OrderedQueue, RoundRobin
from yatta._core.states import ENDED, QUEUED, READY, RELEASE, RETIRING, SEND, UNWANTED, WorkerEvent
from yatta._core.stats import HandlerStats

if TYPE_CHECKING:
    from yatta._wire.specs import MountSpec, Target, WorkerNeeds
    from yatta._wire.values import Payload

# The public API shows fewer states than the core tells apart.
_SHOWN_AS = {states.QUARANTINED: RETIRING, states.EXITING: states.DYING}


class Task:
    """One call, or a batch of them."""

    # The core fills these in.
    id: int
    accepted_at: float
    deadline: float  # or 0, if it has none
    watched_until: float  # when the timers will look at it. A deadline may have moved by then
    sent_at: float
    place: int  # among all that its worker has been sent
    # These are set only if they apply.
    key: int  # of a task for one slot
    membership: Membership  # of a call to a batched handler
    stop_option: Literal["on_timeout", "on_cancel"]  # the policy under which an UNWANTED one stops

    def __init__(self, route: Route, payload: Payload, future: CallFuture | None) -> None:
        self.state = QUEUED
        self.route = route
        self.queue = self.route.queue
        self.payload = payload  # this and the future are let go when it is settled
        self.future = future
        self.worker: Worker | None = None  # while it is HELD or UNWANTED
        self.size_bytes = 0  # of its arguments, unless they are too small to matter
        self.observer: TaskObserver | None = None
        self.timeout_ms = self.route.subsystem.timeout_ms
        self.queue_timeout_ms: float = 0
        self.retries = self.route.subsystem.retries
        self.timing = FROM_CALL
        self.attempt = 1
        if self.route.batching is not None:
            self.membership = Membership()

    def calls(self) -> list[Task]:
        """The calls that it stands for, while a worker holds it."""
        return [self]

    def release(self) -> None:
        self.state, self.worker = RELEASE[self.state], None
        if self.observer is not None:
            self.observer.on_release()

    @property
    def is_settled(self) -> bool:
        return self.state is ENDED or self.state is UNWANTED

    @property
    def started(self) -> bool:
        """Whether the handler may have run. Exact once the worker's tasks have been revoked."""
        return self.state is not QUEUED or self.attempt > 1

    def is_stale(self, now: float) -> bool:
        """Whether it has used half of a deadline that runs from its call."""
        is_timed = self.timing is FROM_CALL and self.timeout_ms > 0
        return is_timed and now - self.accepted_at >= self.timeout_ms / 2000

    def has_timed_out(self, now: float) -> bool:
        return self.is_settled and 0 < self.deadline <= now

    def is_overdue(self, now: float) -> bool:
        """Whether its `queue_timeout_ms` has passed, and it has never begun."""
        wait_s = self.queue_timeout_ms / 1000
        return wait_s > 0 and now >= self.accepted_at + wait_s and not self.started


@dataclass(slots=True)
class Membership:
    """What a call to a batched handler has, besides what every task has."""

    batch: Task | None = None  # while a worker holds it
    group: object = None  # it batches only with calls of the same group
    is_suspect: bool = False
    # While it is the first call of a batch that lingers: until when, and the last call looked at.
    due_at: float = inf
    seen_id: int = 0


class Route:
    """One handler of one subsystem, and how long it has been taking."""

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


class SubsystemState:
    """A subsystem while it is in a pool: its policy, its queues and its handlers."""

    def __init__(self, name: str, policy: Policy, pool: Pool, spec: MountSpec) -> None:
        self.name = name
        self.policy = policy
        # What each call needs of the policy, where compiled code can read it directly.
        self.timeout_ms, self.retries = policy.timeout_ms, min(policy.retries, MAX_RETRIES)
        self.max_queue, self.queue_timeout_ms = policy.max_queue, policy.queue_timeout_ms
        self.pool = pool
        self.spec = spec
        self.handlers: tuple[str, ...] = ()  # as reported by a worker that mounted it
        self.batchings: dict[str, Batching] = {}  # by handler
        self.job_policies: dict[str, object] = {}  # the same. Only a job queue reads them
        self.queues: dict[tuple[object, ...], TaskQueue] = {}
        self.is_open = True  # to new calls
        self.key_order: KeyOrder[Task] | None = None
        self.waiting = 0  # tasks, in all of its queues
        self.overloaded_until = -inf  # until then, its stale tasks are passed over
        # How many more of its tasks workers may hold, counting those that are only prefetched.
        self.capacity = min(policy.max_concurrency, sys.maxsize)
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

    def close(self) -> None:
        """Its removal has begun."""
        self.is_open = False

    def batching_for(self, key: str, options: Batching) -> Batching:
        """The one object by which the calls to a function that is no handler batch together."""
        return self.batchings.setdefault(key, options)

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
        queued = (task for queue in self.queues.values() for task in queue.order.waiting())
        return [
            task
            for task in (*self.loading, *held, *queued)
            if not task.is_settled and task.route.subsystem is self
        ]


class TaskQueue:
    """The waiting tasks of one subsystem and one priority: for any worker, or for one slot."""

    def __init__(
        self,
        subsystem: SubsystemState,
        slot: WorkerSlot | None,
        priority: int,
        batching: Batching | None,
        max_company: int | None,
    ) -> None:
        self.order = OrderedQueue[Task]()
        self.tasks, self.stale = self.order.tasks, self.order.stale
        self.priority = priority
        self.subsystem = subsystem
        self.slot = slot
        self.batching = batching  # if it is for the calls of one batched handler alone
        self.max_company = max_company  # for crash suspects: the most calls that may share a worker
        self.has_turn = False  # whether it is in `turns` now
        self.turns = (slot or subsystem.pool).turns
        if max_company and subsystem.pool.multitask:
            self.turns = subsystem.pool.isolated.setdefault((max_company, batching), RoundRobin())

    def next_task(self, now: float) -> Task | None:
        return self.order.head(now, self.slot is None and now < self.subsystem.overloaded_until)

    def oldest_id(self) -> int:
        return self.tasks[0].id if self.tasks else 0

    def note_dropped(self) -> None:
        self.order.note_dropped()
        self.leave_turns_if_empty()

    def leave_turns_if_empty(self) -> None:
        if self.has_turn and not (self.tasks or self.stale):
            self.has_turn = False
            self.turns.remove(self)


@dataclass(slots=True)
class MountRecord:
    """The mounter's record of a worker."""

    # These are ordered sets, so that a registration costs the same however many there are.
    to_mount: OrderedDict[SubsystemState, None]
    to_unmount: OrderedDict[SubsystemState, None] = field(default_factory=OrderedDict)
    done: set[SubsystemState] = field(default_factory=set)
    in_progress: SubsystemState | None = None  # being mounted or unmounted
    failure: BaseException | None = None


@dataclass(slots=True)
class StopRecord:
    """What tells the stopper that a worker is slow to stop a task, and not stuck."""

    imports: dict[int, float] = field(default_factory=dict)  # when they began, by task id
    import_ended_at: float = -inf  # the last slow one
    task_ended_at: float = -inf  # the last task that ended after its call had
    stuck_task: Task | None = None  # the reason for its quarantine


class Kill(NamedTuple):
    reason: str
    clears_tasks: bool = False  # none of those that callers still wait for is at fault


class Worker:
    link: Link[Task, SubsystemState]

    def __init__(self, pool: Pool, slot: WorkerSlot, now: float) -> None:
        self.pool = pool
        self.slot = slot
        self.multitask = pool.multitask
        self.state = states.STARTING
        self.started_at = now
        self.history: dict[WorkerEvent, float] = {}  # when each event first moved it
        self.tasks: dict[int, Task] = {}  # by id, in the order sent
        self.sent = 0  # how many tasks, not counting those that it gave back
        self.tasks_left = pool.max_tasks  # how many more it may be sent before it retires
        self.job_waits = Counter[int]()  # each task's long waits for a job, by the task's id
        self.last_cost_s = 0.0  # the expected run time of the last task sent
        self.answered_at = -inf  # when its last task ended
        # It is sent no task while it owes one of these two answers. The first is to a ping.
        self.pinged_at: float | None = None
        # The second, from another machine, says how many tasks a revocation has taken back.
        # These are the tasks to stop, if that shows that they had begun.
        self.revoking: list[Task] | None = None
        self.mounts = MountRecord(OrderedDict.fromkeys(pool.subsystems))
        self.stopping = StopRecord()
        self.kill: Kill | None = None  # if Yatta has killed it

    def move(self, event: WorkerEvent, now: float) -> bool:
        """Apply the event, and say whether it changed anything."""
        state = states.MOVES[self.state].get(event)
        if state is None:
            return False
        self.state = state
        self.history.setdefault(event, now)
        self.pool.offer(self)
        self.pool.offer_successor(self)
        return True

    def hold(self, task: Task, now: float) -> None:
        task.state, task.worker, task.sent_at, task.place = SEND[task.state], self, now, self.sent
        self.tasks[task.id] = task
        self.sent += 1

    def give_back(self) -> Task:
        """The last task that it was sent."""
        self.sent -= 1
        self.tasks_left += 1
        return self.tasks.popitem()[1]

    def may_answer(self, task: Task) -> bool:
        """A one-task worker must answer in the order in which it was asked."""
        return self.multitask or task.place == self.sent - len(self.tasks)

    def began_at(self, task: Task) -> float:
        """When the task began, as near as the host can tell while it is still running."""
        return task.sent_at if self.multitask else max(task.sent_at, self.answered_at)

    @property
    def id(self) -> str:
        return self.slot.name

    @property
    def public_state(self) -> str:
        return _SHOWN_AS.get(self.state, self.state).name.lower()

    @property
    def alive(self) -> bool:
        return self.state not in (states.EXITING, states.DYING, states.GONE)

    @property
    def in_service(self) -> bool:
        """Whether it takes tasks now, or is about to."""
        return self.state in (states.STARTING, READY, states.MOUNTING)

    @property
    def asked_to_stop(self) -> bool:
        return self.state in (states.STOPPING, states.EXITING)

    def __str__(self) -> str:
        pid = f", pid {self.link.pid}" if self.link.pid else ""
        return f"{self.id} ({self.pool.role}{pid})"


@dataclass(eq=False)
class WorkerSlot:
    """A place in a pool. Workers come and go, while the slot keeps its name and its record."""

    name: str
    index: int
    needs: WorkerNeeds
    worker: Worker | None = None
    retirees: list[Worker] = field(default_factory=list)  # earlier workers that have yet to exit
    turns: RoundRobin[TaskQueue] = field(default_factory=RoundRobin)  # of tasks for it alone
    retiree_exited_at: float = -inf
    served_own_last: bool = False  # if so, the queues for any worker come next
    outage: BaseException | None = None  # why its worker cannot be started
    was_ever_ready: bool = False
    starts: int = 0
    failed_starts: int = 0  # in a row
    early_deaths: int = 0  # in a row, with no task to blame

    def held_by_retirees(self) -> int:
        """Tasks that count against the slot's concurrency, although an earlier worker has them.

        Otherwise each retirement would add capacity, and processes could pile up. A quarantined
        worker is left out, because its stuck tasks must not hold up its successor.
        """
        return sum(len(each.tasks) for each in self.retirees if each.state is RETIRING)


class Pool:
    def __init__(
        self,
        name: str,
        role: Role,
        needs: Sequence[WorkerNeeds],  # of each slot
        concurrency: int = 1,
        max_tasks: int | None = None,
    ) -> None:
        self.name = name
        self.role = role
        self.concurrency = concurrency
        self.multitask = role == "io-pool" or concurrency > 1
        self.max_tasks = min(max_tasks or sys.maxsize, sys.maxsize)  # in the life of one worker
        self.is_exclusive = any(each.is_exclusive for each in needs)
        self.slots = [WorkerSlot(f"{name}-{n + 1}", n, each) for n, each in enumerate(needs)]
        self.workers: list[Worker] = []  # including those that are on their way out
        self.subsystems: dict[SubsystemState, None] = {}  # in the order in which they were added
        self.outage: BaseException | None = None  # why no worker at all can be started
        self.closed = False
        self.waiting = 0  # tasks, in all of its queues
        self.waiting_bytes = 0  # of their arguments
        self.turns: RoundRobin[TaskQueue] = RoundRobin()  # queues with tasks for any worker
        # Queues of crash suspects, by their `max_company` and batching.
        self.isolated: dict[tuple[int, Batching | None], RoundRobin[TaskQueue]] = {}
        self.has_priorities = False  # whether any queue has had a priority other than 0
        # These are ordered sets, so that finding a worker costs the same in a pool of any size.
        self.idle: dict[Worker, None] = {}
        self.has_capacity: dict[Worker, None] = {}  # busy, but able to take more
        self.slots_with_tasks: dict[WorkerSlot, None] = {}  # those whose own `turns` are not empty
        self.used_up: list[Worker] = []  # many-task workers that have been sent their last task
        self.lingering: list[tuple[TaskQueue, float]] = []  # queues that need a turn at that time

    def offer(self, worker: Worker) -> None:
        """Put the worker in `idle`, in `has_capacity` or in neither, as it now deserves."""
        self.idle.pop(worker, None)
        self.has_capacity.pop(worker, None)
        if worker.state is READY and worker.pinged_at is None and worker.revoking is None:
            if not worker.tasks_left:
                pass
            elif not worker.tasks:
                self.idle[worker] = None
            elif self.multitask or len(worker.tasks) * worker.last_cost_s < PREFETCH_S:
                self.has_capacity[worker] = None

    def offer_successor(self, worker: Worker) -> None:
        """If the worker has retired, whatever it no longer holds is capacity for its successor."""
        successor = worker.slot.worker
        if successor is not None and successor is not worker:
            self.offer(successor)

    def give_turn(self, queue: TaskQueue) -> None:
        """Let the queue compete for workers, if it has a task that could begin."""
        if not queue.has_turn and (queue.tasks or queue.stale) and queue.subsystem.capacity:
            queue.has_turn = True
            (queue.turns.join if self.has_priorities else queue.turns.append)(queue)
            if queue.slot is not None:
                self.slots_with_tasks[queue.slot] = None

    def add_capacity(self, subsystem: SubsystemState, count: int) -> None:
        subsystem.capacity += count
        if subsystem.capacity == count:
            # Oldest first, or under `max_concurrency` one slot's tasks could starve another's.
            for queue in sorted(subsystem.queues.values(), key=TaskQueue.oldest_id):
                self.give_turn(queue)

    def queued(self, slot: WorkerSlot | None) -> list[Task]:
        """The tasks that wait for this slot alone or, given None, for any."""
        queues = (queue for each in self.subsystems for queue in each.queues.values())
        return [task for queue in queues if queue.slot is slot for task in queue.order.waiting()]
