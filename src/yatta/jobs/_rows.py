"""A job as it is stored, and what a host reports of an attempt. See docs/reference/job-format.md.

Times are whole microseconds since 1970, by the store's clock.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

WAITING, RUNNING, DONE, FAILED, CANCELLED = STATES = (
    "waiting", "running", "done", "failed", "cancelled",
)  # fmt: skip

SECOND = 1_000_000
MILLISECOND = 1_000
NEVER = 2**62

# In place of the host of a workflow that has ended, until its cancelled steps have stopped.
ITS_STEPS = "steps"

Name = tuple[str, str]  # a graph id and a handler

# The bits of `defaulted`: the options that an enqueuer left for the handler's policy to decide.
DEFAULT_ATTEMPTS, DEFAULT_BACKOFF = 1, 2

_MAX_INSERT_ROWS, _MAX_INSERT_CHARS = 5_000, 16 << 20
_MAX_MESSAGE_CHARS = 2_000
_MAX_TRACEBACK_CHARS = 16_000


class NewJob(NamedTuple):
    """A job that has yet to be stored. It is due `delay` after that, unless it has a `run_at`."""

    graph_id: str
    handler: str
    priority: int = 0
    max_attempts: int = 4
    backoff_ms: int = 1_000
    timeout_ms: int | None = None
    unique_key: str | None = None
    delay: int = 0
    run_at: int | None = None
    arguments: str = "[[],{}]"
    on_duplicate: str = "follow"
    reserved_id: int | None = None
    defaulted: int = DEFAULT_ATTEMPTS | DEFAULT_BACKOFF
    group_key: str | None = None
    expires_in: int | None = None  # after it is due
    context: str | None = None
    failed_id: int | None = None  # the job whose `on_failure` made it
    parent_id: int | None = None
    step_key: str | None = None
    generation: int | None = None


def statements(jobs: Sequence[NewJob]) -> Iterator[Sequence[NewJob]]:
    """As many at a time as one statement should insert."""
    start = chars = 0
    for end, job in enumerate(jobs, 1):
        chars += len(job.arguments)
        if end == len(jobs) or end - start == _MAX_INSERT_ROWS or chars > _MAX_INSERT_CHARS:
            yield jobs[start:end]
            start, chars = end, 0


class Row(NamedTuple):
    id: int
    state: str
    # The host whose attempt has not stopped yet. No other may begin until it has, whatever `state`.
    host: str | None
    claims: int  # the fencing token: it rises with each claim, and nothing lowers it
    attempt: int  # how many attempts have been counted
    attempts_left: int
    run_at: int
    ended_at: int | None
    hold: str | None  # what keeps a waiting job from being claimed, even when it is due
    max_company: int | None  # after a crash: the most jobs in its worker, counting itself
    requeues: int | None  # how often it has been given back because no worker fell free
    turn_at: int | None  # while it is at the front of its group: its place among the other groups
    ordered_in: str | None  # the ordered limit under which it has its group's turn
    expires_at: int | None
    waits_for: str | None  # of a workflow
    step_key: str | None  # what its workflow knows it by
    generation: int | None  # its workflow's, when that started it; None if its failure is final

    # The latest attempt, if `began_at` is set. The next claim moves it to `earlier_attempts`.
    began_at: int | None
    stopped_at: int | None
    worker_id: str | None
    error: str | None
    error_type: str | None
    progress: str | None
    result: str | None
    result_types: str | None  # or, if the result could not be stored, the reason

    # No rule changes the rest.
    graph_id: str
    handler: str
    priority: int
    max_attempts: int
    backoff_ms: int
    timeout_ms: int | None
    unique_key: str | None
    enqueued_at: int
    group_key: str | None
    failed_id: int | None
    parent_id: int | None
    context: str | None
    # These can be large, so they are empty in a row that was read only for a rule.
    earlier_attempts: str | None
    arguments: str


CHANGING_FIELDS = Row._fields[: Row._fields.index("graph_id")]


Line = tuple[str, str, int, bool]  # a graph id, a handler, a priority, and whether in groups
GroupLine = tuple[str, str, int, str]  # the same, for one group


class Head(NamedTuple):
    """The first of the claimable jobs in a line."""

    graph_id: str
    handler: str
    priority: int
    is_grouped: bool
    run_at: int  # or `turn_at`, in groups
    id: int
    attempts_left: int
    size: int  # of its arguments
    blocked_until: int = 0  # by a limit, unless a job stops sooner


def head_of(row: Row) -> Head:
    return Head._make((
        row.graph_id, row.handler, row.priority, row.group_key is not None,
        row.turn_at or row.run_at, row.id, row.attempts_left, len(row.arguments), 0,
    ))  # fmt: skip


class ClaimedJob(NamedTuple):
    """As much of a row as a host needs to run an attempt."""

    id: int
    claims: int
    attempt: int
    attempts_left: int
    max_attempts: int
    timeout_ms: int | None
    max_company: int | None
    requeues: int | None
    context: str | None
    arguments: str
    parent_id: int | None
    history: Any = None  # of a workflow


class ScheduleRow(NamedTuple):
    name: str
    definition: str  # a digest, which tells whether a host has changed the schedule
    settled_until: int  # each tick up to this time has made its job, or been passed over
    job_id: int | None = None  # the last job that it made
    job_definition: str | None = None  # the definition that made that job
    # So that a host which has the subsystem, and not the schedule, can tell when it ticks.
    graph_id: str | None = None
    cron: str | None = None
    timezone: str | None = None
    undeclared_until: int | None = None  # the last time at which such a host saw a tick pass


class Verdict(Enum):
    STILL_RUNNING = auto()
    SUCCEEDED = auto()
    RAISED = auto()  # or timed out, or crashed, or was stopped because the host's lease lapsed
    GAVE_UP = auto()
    CUT_SHORT = auto()  # by a clean shutdown, or by a worker's death that may be another's fault
    POSTPONED = auto()  # it raised `Later`
    PARKED = auto()  # a workflow has to wait
    NOT_BEGUN = auto()
    REQUEUED = auto()  # not begun, because no worker fell free in time


class AttemptReport(NamedTuple):
    id: int
    claims: int
    verdict: Verdict
    began_at: int | None = None
    stopped_at: int | None = None
    worker_id: str | None = None
    progress: str | None = None
    result: str | None = None
    result_types: str | None = None
    error: str | None = None
    suspects: int = 0  # if its worker died and it may be at fault: how many may be, counting itself
    delay: int = 0  # if it is postponed
    parking: Any = None
    parent_id: int | None = None


def error_json(type_name: str, message: str, traceback: str = "") -> str:
    """An attempt's error as it is stored. A long traceback keeps its end."""
    return json.dumps(
        {
            "type_name": type_name[:_MAX_MESSAGE_CHARS],
            "message": message[:_MAX_MESSAGE_CHARS],
            "traceback": traceback[-_MAX_TRACEBACK_CHARS:],
        }
    )


def error_type_of(error: str | None) -> str | None:
    """As it stands in the JSON, which the migration from format 1 can also find."""
    return error and (error.partition('{"type_name": "')[2].partition('"')[0][:200] or None)


def parsed(text: str | None) -> object:
    """What a column of JSON holds, or None if it is empty or corrupt."""
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError):
        return None


def attempts_of(row: Row) -> list[dict[str, object]]:
    """Every attempt that the row remembers, oldest first."""
    earlier = parsed(row.earlier_attempts)
    attempts = [each for each in earlier if type(each) is dict] if type(earlier) is list else []
    if row.began_at is not None:
        times = {"began_at": row.began_at, "stopped_at": row.stopped_at}
        attempts.append({**times, "worker_id": row.worker_id, "error": parsed(row.error)})
    return attempts
