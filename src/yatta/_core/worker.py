"""The life of a worker, as one table.

- Only a READY worker is sent tasks, and it has mounted every subsystem of its pool.
- An event that the table does not list for a state changes nothing. That is why a worker is
  replaced exactly once, however many signs of its death arrive and in whatever order.
- Every worker ends in GONE, by way of EXITED.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from enum import Enum, auto
from math import inf
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from yatta._core.interface import Link
    from yatta._core.pool import Pool, WorkerSlot
    from yatta._core.task import SubsystemState, Task


class State(Enum):
    STARTING = auto()  # booting, or mounting for the first time
    READY = auto()
    MOUNTING = auto()  # catching up with a subsystem that came or went
    RETIRING = auto()  # finishing what it holds, while a successor takes its slot
    QUARANTINED = auto()  # retiring with a task that will not stop; kept alive for its others
    STOPPING = auto()  # asked to tear down and exit
    EXITING = auto()  # was STOPPING, and now only its exit status is awaited
    DYING = auto()  # killed or cut off without having been asked to stop; likewise
    GONE = auto()


class Event(Enum):
    CAUGHT_UP = auto()  # it has mounted exactly what its pool hosts
    OUTDATED = auto()  # its pool gained or lost a subsystem
    RETIRED = auto()
    STUCK = auto()
    ASKED_TO_STOP = auto()
    KILLED = auto()
    CHANNEL_CLOSED = auto()
    EXITED = auto()


STARTING, READY, MOUNTING, RETIRING, QUARANTINED, STOPPING, EXITING, DYING, GONE = State
CAUGHT_UP, OUTDATED, RETIRED, STUCK, ASKED_TO_STOP, KILLED, CHANNEL_CLOSED, EXITED = Event

_ENDINGS = {ASKED_TO_STOP: STOPPING, KILLED: DYING, CHANNEL_CLOSED: DYING, EXITED: GONE}
MOVES: dict[State, dict[Event, State]] = {
    STARTING: {CAUGHT_UP: READY, **_ENDINGS},
    READY: {OUTDATED: MOUNTING, RETIRED: RETIRING, **_ENDINGS},
    MOUNTING: {CAUGHT_UP: READY, RETIRED: RETIRING, **_ENDINGS},
    RETIRING: {STUCK: QUARANTINED, **_ENDINGS},
    QUARANTINED: _ENDINGS,
    STOPPING: {KILLED: EXITING, CHANNEL_CLOSED: EXITING, EXITED: GONE},
    EXITING: {EXITED: GONE},
    DYING: {EXITED: GONE},
    GONE: {},
}

# A quicker import excuses nothing, or a loop that tries an optional one would never be stopped.
SLOW_IMPORT_S = 0.02

# The public API shows fewer states than the core tells apart.
_SHOWN_AS = {QUARANTINED: RETIRING, EXITING: DYING}


@dataclass(slots=True)
class Awaited:
    """The answers that a worker owes the scheduler. It is sent no task until they have come."""

    pong_since: float | None = None  # when the unanswered ping was sent
    revoke_count: bool = False  # only a worker on another machine makes us wait for this
    tasks_to_stop: list[Task] = field(default_factory=list)  # if that count shows that they began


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

    def imported_at(self, now: float) -> float:
        """The last moment at which a slow import was in progress."""
        is_importing = now - min(self.imports.values(), default=now) >= SLOW_IMPORT_S
        return now if is_importing else self.import_ended_at


@dataclass(slots=True)
class LifeRecord:
    """The supervisor's record of a worker, from which it explains an exit and reacts to it."""

    overlaps_predecessor: bool  # which may still hold a port or lock that this one's setup needs
    ready_at: float | None = None
    has_retired: bool = False
    channel_closed_at: float | None = None
    stuck_task: Task | None = None  # the reason for its quarantine
    quarantined_at: float = inf
    kill_reason: str | None = None  # set only if Yatta killed it
    are_tasks_innocent: bool = False  # whether that was for no fault of those still in progress


class Worker:
    link: Link

    def __init__(self, pool: Pool, slot: WorkerSlot) -> None:
        self.pool = pool
        self.slot = slot
        self.multitask = pool.multitask
        self.state = STARTING
        self.tasks: dict[int, Task] = {}  # by id, in the order sent
        self.tasks_left = pool.max_tasks  # how many more it may be sent before it retires
        self.is_isolated = False  # whether it was given over to the suspects of a crash
        self.job_waits = Counter[int]()  # each task's long waits for a job, by the task's id
        self.last_cost_s = 0.0  # the expected run time of the last task sent
        self.answered_at = -inf  # when its last task ended
        self.awaited = Awaited()
        self.mounts = MountRecord(OrderedDict.fromkeys(pool.subsystems))
        self.stopping = StopRecord()
        self.life = LifeRecord(overlaps_predecessor=bool(slot.retirees))

    def move(self, event: Event) -> bool:
        """Apply the event, and say whether it changed anything."""
        state = MOVES[self.state].get(event)
        if state is None:
            return False
        self.state = state
        self.pool.offer(self)
        self.pool.offer_successor(self)
        return True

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
        return self.state not in (EXITING, DYING, GONE)

    @property
    def in_service(self) -> bool:
        """Whether it takes tasks now, or is about to."""
        return self.state in (STARTING, READY, MOUNTING)

    @property
    def asked_to_stop(self) -> bool:
        return self.state in (STOPPING, EXITING)

    def __str__(self) -> str:
        pid = f", pid {self.link.pid}" if self.link.pid else ""
        return f"{self.id} ({self.pool.role}{pid})"
