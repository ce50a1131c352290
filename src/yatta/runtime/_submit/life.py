"""The life of one run of a runtime, as one table. An event that it does not list changes nothing.

Only a RUNNING one takes calls. Those that other threads make while it is STARTING wait.
"""

from __future__ import annotations

from enum import Enum, auto


class RuntimeState(Enum):
    STARTING = auto()
    RUNNING = auto()
    FAILED = auto()  # its start failed or its loop ended, and nobody has closed it yet
    CLOSING = auto()
    CLOSED = auto()


class RuntimeEvent(Enum):
    MOUNTED = auto()
    BROKE = auto()
    ASKED_TO_CLOSE = auto()
    ENDED = auto()  # its workers have exited, or have been killed without the loop's help


STARTING, RUNNING, FAILED, CLOSING, CLOSED = RuntimeState
MOUNTED, BROKE, ASKED_TO_CLOSE, ENDED = RuntimeEvent

MOVES: dict[RuntimeState, dict[RuntimeEvent, RuntimeState]] = {
    STARTING: {MOUNTED: RUNNING, BROKE: FAILED, ASKED_TO_CLOSE: CLOSING, ENDED: CLOSED},
    RUNNING: {BROKE: FAILED, ASKED_TO_CLOSE: CLOSING, ENDED: CLOSED},
    FAILED: {ASKED_TO_CLOSE: CLOSING, ENDED: CLOSED},
    CLOSING: {ENDED: CLOSED},
    CLOSED: {},
}


class Life:
    """Any thread may read it."""

    def __init__(self) -> None:
        self.state = STARTING
        self.error: BaseException | None = None  # the first reason why it takes no more calls

    def move(self, event: RuntimeEvent, error: BaseException | None = None) -> bool:
        """Apply the event, and say whether it changed anything."""
        if self.error is None:
            self.error = error
        state = MOVES[self.state].get(event)
        self.state = state or self.state
        return state is not None
