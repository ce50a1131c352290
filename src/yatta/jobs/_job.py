"""What a caller sees of a job."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from yatta._errors import PayloadError, WorkerTraceback, YattaError
from yatta._wire.json_values import arguments_from_json, from_json
from yatta.jobs._errors import not_found
from yatta.jobs._history import SLEEP, WaitsFor
from yatta.jobs._rows import CANCELLED, DONE, NEVER, WAITING, Row, attempts_of, parsed
from yatta.jobs._rules import EXPIRED, IN_WORKFLOW

_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)


def to_stored_time(moment: datetime) -> int:
    return (moment - _EPOCH) // _MICROSECOND


_EARLIEST, _LATEST = (
    to_stored_time(datetime.min.replace(tzinfo=UTC)),
    to_stored_time(datetime.max.replace(tzinfo=UTC)),
)


def to_datetime(time: int) -> datetime:
    return _EPOCH + min(max(time, _EARLIEST), _LATEST) * _MICROSECOND


@dataclass(frozen=True, slots=True)
class AttemptError:
    type_name: str
    message: str
    traceback: str


@dataclass(frozen=True, slots=True)
class Attempt:
    began_at: datetime
    ended_at: datetime | None
    worker_id: str | None
    error: AttemptError | None


class JobFailedError(YattaError):
    """The job has failed. `job.attempts` says why."""

    def __init__(self, message: str, *, job: Job) -> None:
        super().__init__(message)
        self.job = job


class JobCancelledError(YattaError):
    """The job was cancelled."""

    def __init__(self, message: str, *, job: Job) -> None:
        super().__init__(message)
        self.job = job


class Job:
    """A job as it was at one moment. It never changes: `get` gives a newer one.

    Each field is decoded when it is read. Where a row is corrupt, the field is empty.
    """

    __slots__ = ("_is_duplicate", "_row")

    def __init__(self, row: Row, is_duplicate: bool = False) -> None:
        self._row = row
        self._is_duplicate = is_duplicate

    @property
    def id(self) -> str:
        return str(self._row.id)

    @property
    def graph_id(self) -> str:
        return self._row.graph_id

    @property
    def handler(self) -> str:
        return self._row.handler

    @property
    def group(self) -> str | None:
        return self._row.group_key

    @property
    def parent_id(self) -> str | None:
        """The workflow of which it is a step."""
        return None if self._row.parent_id is None else str(self._row.parent_id)

    @property
    def args(self) -> list[Any]:
        return (arguments_from_json(self._row.arguments) or ([], {}))[0]

    @property
    def kwargs(self) -> dict[str, Any]:
        return (arguments_from_json(self._row.arguments) or ([], {}))[1]

    @property
    def state(self) -> str:
        """`waiting`, `running`, `done`, `failed` or `cancelled`. A later release may add more."""
        return self._row.state

    @property
    def progress(self) -> tuple[float, float | None] | None:
        """What the latest attempt last passed to `yatta.progress`.

        For a workflow: how many of its steps have ended, and how many it has started.
        """
        match parsed(self._row.progress):
            case [int() | float() as done, int() | float() | None as total]:
                return done, total
        return None

    @property
    def result(self) -> Any:
        """None unless the job is done, and its result could be stored."""
        with suppress(ValueError):
            return from_json(self._row.result or "", self._row.result_types)
        return None

    @property
    def enqueued_at(self) -> datetime:
        return to_datetime(self._row.enqueued_at)

    @property
    def run_at(self) -> datetime:
        """When its next attempt is due, or when its last one was."""
        row = self._row  # a workflow that waits with no time limit has no such time
        return to_datetime(row.enqueued_at if row.run_at == NEVER else row.run_at)

    @property
    def ended_at(self) -> datetime | None:
        return _optional_datetime(self._row.ended_at)

    @property
    def duplicate(self) -> bool:
        """Whether `enqueue` found this job under its `unique` key, and so made none."""
        return self._is_duplicate

    @property
    def attempts(self) -> tuple[Attempt, ...]:
        """The latest hundred, oldest first."""
        return tuple(map(_attempt, attempts_of(self._row)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and (self._row, self.duplicate) == (
            other._row,
            other.duplicate,
        )

    def __hash__(self) -> int:
        return hash(self._row.id)

    def __repr__(self) -> str:
        name = f"{self.graph_id}.{self.handler}"
        return f"<Job {self.id} {name!r} {self.state}>"


def _optional_datetime(time: object) -> datetime | None:
    return to_datetime(time) if isinstance(time, int) else None


def _attempt(stored: dict[str, Any]) -> Attempt:
    error = stored.get("error")
    fields = "type_name", "message", "traceback"
    return Attempt(
        _optional_datetime(stored.get("began_at")) or _EPOCH,
        _optional_datetime(stored.get("stopped_at")),
        stored.get("worker_id"),
        AttemptError(*(str(error.get(f, "")) for f in fields)) if type(error) is dict else None,
    )


def parse_id(job_id: object) -> int:
    if not isinstance(job_id, str):
        raise TypeError(f"A job's id is a string, such as job.id, not {job_id!r}")
    if not (job_id.isascii() and job_id.isdigit() and len(job_id) <= 18 and job_id[0] != "0"):
        raise not_found(job_id)
    return int(job_id)


def result_of(row: Row) -> Any:
    """What `wait` returns or raises for a job that has ended."""
    if row.state == DONE:
        with suppress(ValueError):
            return from_json(row.result or "", row.result_types)
    raise error_of(row)


def stored_result(job: Job) -> Any:
    """The same, for a snapshot. Unlike `job.result`, it raises for a result that was dropped."""
    return result_of(job._row)


def awaited_by(job: Job) -> str | None:
    """In words, what a workflow that is parked waits for."""
    row, waits = job._row, WaitsFor.of(job._row.waits_for)
    if row.state != WAITING or not (row.hold == IN_WORKFLOW or row.run_at == waits.until):
        return None
    if not waits.event:
        return "its steps"
    return "its sleep to end" if SLEEP in waits.event[0] else f"the event {waits.event[0]!r}"


def error_of(row: Row) -> Exception:
    """Why a job that has ended has no result."""
    job = Job(row)
    subject = f"Job {job.id} ({job.graph_id}.{job.handler})"
    if row.state == DONE:
        reason = parsed(row.result_types) if row.result is None else "it is corrupt"
        why = f": {reason}" if isinstance(reason, str) else ""
        return PayloadError(f"{subject} is done, but its result could not be stored{why}.")
    if row.state == CANCELLED:
        return JobCancelledError(f"{subject} was cancelled.", job=job)
    error = job.attempts[-1].error if job.attempts else None
    why = f": {error.type_name}: {error.message}" if error else "."
    when = "" if row.error == EXPIRED else f" on attempt {row.attempt}"
    failure = JobFailedError(f"{subject} failed{when}{why}", job=job)
    failure.__cause__ = WorkerTraceback(error.traceback) if error and error.traceback else None
    return failure
