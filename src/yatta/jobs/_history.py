"""What a workflow's run is told of its past, and what it asks for when it has to wait.

Between a host and its worker these cross as plain tuples, which are far quicker than classes.
"""

from __future__ import annotations

import json
from functools import lru_cache
from typing import Any, NamedTuple

from yatta.jobs._rows import Row, parsed

MAX_STEPS = 100_000
MAX_WAITS = 10_000
SLEEP = "\t"  # begins the name of the event for which a sleep waits, in vain


class RunHistory(NamedTuple):
    # Each step's key, its id, its state if it has ended and stopped, and its result's columns.
    steps: list[Any]
    failures: list[tuple[Any, ...]]  # the rows of the steps that failed or were cancelled
    events: list[list[Any]]  # a name, a number, and the value as arguments; or None for a timeout
    waits_for: str | None
    inherited: tuple[Any, ...]  # by each step: priority, group and context
    problem: str | None = None  # why the rest could not be read


class Parking(NamedTuple):
    """A step is named by its id, or if it is new by `~` its place in `new`."""

    new: list[tuple[Any, ...]]  # each a `NewJob`
    revived: list[int]  # they had failed or been cancelled before the workflow was retried
    final: list[int]  # failures that it has acted on, and that no retry may undo
    steps: tuple[int, int] | None  # it waits for the steps from one to the other; or else for:
    event: tuple[str, int, int | None] | None  # a name, a number, and the longest wait
    position: int


class WaitsFor(NamedTuple):
    """The column of that name, which a workflow has from the first time that it parks."""

    steps: list[int] | None = None  # the first id and the last
    event: list[Any] | None = None  # a name and a number
    until: int | None = None
    has_events: bool = False  # whether it has ever waited for one
    position: int = 0  # how many waits its last run had begun
    generation: int = 0  # how often it has been retried
    accepted_id: int = 0  # it may pass over the steps up to this one

    @staticmethod
    @lru_cache(maxsize=1024)  # one commit asks several times
    def of(text: str | None) -> WaitsFor:
        """What is corrupt is left out, which only makes the workflow run and park again."""
        stored = parsed(text)
        fields: dict[str, Any] = {}
        for item in stored.items() if isinstance(stored, dict) else ():
            match item:
                case (
                    ("steps", [int(), int()])
                    | ("event", [str(), int()])
                    | ("until" | "position" | "generation" | "accepted_id", int())
                    | ("has_events", bool())
                ):
                    fields[item[0]] = item[1]
        return WaitsFor(**fields)

    def stored(self) -> str:
        return json.dumps({name: value for name, value in self._asdict().items() if value})


def in_next_generation(row: Row, accepted_id: int) -> Row:
    """For a workflow that has just been retried. Its next run revives the steps that it needs."""
    if row.waits_for is None:
        return row
    waits = WaitsFor.of(row.waits_for)
    waits = waits._replace(
        generation=waits.generation + 1, accepted_id=max(waits.accepted_id, accepted_id)
    )
    return row._replace(waits_for=waits.stored())
