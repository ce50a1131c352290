"""The lives of a task and of a worker, each as one table.

A task is settled exactly once, since `SETTLE` leads only to states that it cannot start from.
A move that its table does not list is a bug, and raises.

    QUEUED ──SEND──► HELD ──RELEASE──► RETURNED ──REQUEUE──► QUEUED
       │SETTLE         │SETTLE            │SETTLE
       ▼               ▼                  ▼
     ENDED          UNWANTED ──RELEASE──► ENDED

For a worker:

- Only a READY one is sent tasks, and it has mounted every subsystem of its pool.
- An event that the table does not list for a state changes nothing. That is why a worker is
  replaced exactly once, however many signs of its death arrive and in whatever order.
- Every worker ends in GONE, by way of EXITED.
"""

from __future__ import annotations

from enum import Enum, IntEnum, auto


class TaskState(IntEnum):  # which, unlike a plain `Enum`, is hashed in C
    QUEUED = auto()
    HELD = auto()  # by a worker, which may not have begun it
    RETURNED = auto()  # by that worker, with an outcome that is being loaded, or with none
    UNWANTED = auto()  # its call has ended, and a worker still holds it
    ENDED = auto()


QUEUED, HELD, RETURNED, UNWANTED, ENDED = TaskState
SETTLED = frozenset({UNWANTED, ENDED})

SEND = {QUEUED: HELD}
RELEASE = {HELD: RETURNED, UNWANTED: ENDED}
REQUEUE = {RETURNED: QUEUED}
SETTLE = {QUEUED: ENDED, HELD: UNWANTED, RETURNED: ENDED}


class WorkerState(Enum):
    STARTING = auto()  # booting, or mounting for the first time
    READY = auto()
    MOUNTING = auto()  # catching up with a subsystem that came or went
    RETIRING = auto()  # finishing what it holds, while a successor takes its slot
    QUARANTINED = auto()  # retiring with a task that will not stop; kept alive for its others
    STOPPING = auto()  # asked to tear down and exit
    EXITING = auto()  # was STOPPING, and now only its exit status is awaited
    DYING = auto()  # killed or cut off without having been asked to stop; likewise
    GONE = auto()


class WorkerEvent(Enum):
    CAUGHT_UP = auto()  # it has mounted exactly what its pool has
    OUTDATED = auto()  # its pool gained or lost a subsystem
    RETIRED = auto()
    STUCK = auto()
    ASKED_TO_STOP = auto()
    KILLED = auto()
    CHANNEL_CLOSED = auto()
    EXITED = auto()


STARTING, READY, MOUNTING, RETIRING, QUARANTINED, STOPPING, EXITING, DYING, GONE = WorkerState
CAUGHT_UP, OUTDATED, RETIRED, STUCK, ASKED_TO_STOP, KILLED, CHANNEL_CLOSED, EXITED = WorkerEvent

_ENDINGS = {ASKED_TO_STOP: STOPPING, KILLED: DYING, CHANNEL_CLOSED: DYING, EXITED: GONE}
MOVES: dict[WorkerState, dict[WorkerEvent, WorkerState]] = {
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
