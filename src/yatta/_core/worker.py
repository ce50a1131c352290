"""The life of a worker, as one table.

- Only a READY worker is sent tasks, and it has mounted every subsystem of its pool.
- An event that the table does not list for a state changes nothing. That is why a worker is
  replaced exactly once, however many signs of its death arrive and in whatever order.
- Every worker ends in GONE, by way of EXITED.
"""

from __future__ import annotations

from enum import Enum, auto
from math import inf
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from yatta._core.interface import Link
    from yatta._core.pool import Pool, WorkerSlot
    from yatta._core.task import SubsystemState, Task


class State(Enum):
    STARTING = "starting"  # booting, or mounting for the first time
    READY = "ready"
    MOUNTING = "mounting"  # catching up with a subsystem that came or went
    RETIRING = "retiring"  # finishing what it holds; its slot has a successor
    STOPPING = "stopping"  # asked to tear down and exit
    DYING = "dying"  # killed, or cut off: only its exit status is awaited
    GONE = "gone"


class Event(Enum):
    CAUGHT_UP = auto()
    OUTDATED = auto()
    RETIRED = auto()
    ASKED_TO_STOP = auto()
    KILLED = auto()
    CHANNEL_CLOSED = auto()
    EXITED = auto()


STARTING, READY, MOUNTING, RETIRING, STOPPING, DYING, GONE = State
CAUGHT_UP, OUTDATED, RETIRED, ASKED_TO_STOP, KILLED, CHANNEL_CLOSED, EXITED = Event

_DEATHS = {KILLED: DYING, CHANNEL_CLOSED: DYING, EXITED: GONE}
MOVES: dict[State, dict[Event, State]] = {
    STARTING: {CAUGHT_UP: READY, ASKED_TO_STOP: STOPPING, **_DEATHS},
    READY: {OUTDATED: MOUNTING, RETIRED: RETIRING, ASKED_TO_STOP: STOPPING, **_DEATHS},
    MOUNTING: {CAUGHT_UP: READY, RETIRED: RETIRING, ASKED_TO_STOP: STOPPING, **_DEATHS},
    RETIRING: {ASKED_TO_STOP: STOPPING, **_DEATHS},
    STOPPING: _DEATHS,
    DYING: {EXITED: GONE},
    GONE: {},
}


class Worker:
    link: Link

    def __init__(self, pool: Pool, slot: WorkerSlot) -> None:
        self.pool = pool
        self.slot = slot
        self.multitask = pool.multitask
        self.state = STARTING
        self.tasks: dict[int, Task] = {}  # by id, in the order sent
        self.pace_s = 0.0  # the expected cost of the last task sent
        self.answered_at = -inf  # when its last task ended
        self.tasks_left = pool.max_tasks  # how many more tasks it may be sent
        self.mounted: list[SubsystemState] = []
        self.mounting: SubsystemState | None = None  # the mount or unmount that it is working on
        self.pinged_at: float | None = None  # until it answers, it is sent nothing
        self.revoking = False  # likewise, until it has said what it gave back
        self.unstopped: list[Task] = []  # settled meanwhile, and perhaps running
        self.overlaps = bool(slot.retirees)  # one may still hold what its `setup` needs
        self.ready_at: float | None = None
        self.cut_off_at: float | None = None
        self.over_memory_limit = False  # past its memory limit
        self.asked_to_stop = False
        self.failure: BaseException | None = None  # the mount that it could not make
        self.stuck_task: Task | None = None  # would not stop; the worker is kept for the others
        self.kill_reason: str | None = None  # why Yatta killed it

    def move(self, event: Event) -> bool:
        """Apply the event, and say whether it changed anything."""
        state = MOVES[self.state].get(event)
        if state is None:
            return False
        self.state = state
        self.pool.offer(self)
        return True

    def began_at(self, task: Task) -> float:
        """As near as the host can tell while the task is still running."""
        return task.sent_at if self.multitask else max(task.sent_at, self.answered_at)

    @property
    def id(self) -> str:
        return self.slot.name

    @property
    def alive(self) -> bool:
        return self.state not in (DYING, GONE)

    @property
    def in_service(self) -> bool:
        """Whether it takes tasks now, or is about to."""
        return self.state in (STARTING, READY, MOUNTING)

    def __str__(self) -> str:
        pid = f", pid {self.link.pid}" if self.link.pid else ""
        return f"{self.id} ({self.pool.role}{pid})"
