"""The life of a job. Each rule takes a row and the time, and returns the row as it should be.

    waiting ──claim──► running ──settle, lose──► done, failed, or waiting again
    waiting, running ──cancel──► cancelled
    failed, cancelled ──retry──► waiting

- An attempt is counted when it is claimed, so a job that takes its host down still ends.
- `host` is set by a claim, and cleared only when that attempt has stopped or its host is lost.
- A report counts only if its claim is the row's latest. Applying one twice changes nothing.

A rule that has nothing to change returns the very row that it was given.
"""

from __future__ import annotations

import json

from yatta.jobs._rows import (
    CANCELLED,
    DONE,
    FAILED,
    MILLISECOND,
    RUNNING,
    WAITING,
    AttemptReport,
    NewJob,
    Row,
    Verdict,
    attempts_of,
    error_json,
)

MAX_BACKOFF_MS = 3_600_000
# The job is seldom to blame for a lost host, so it waits only long enough for the jitter to part
# it from a job that was.
_MAX_BACKOFF_AFTER_LOSS_MS = 500
_MAX_EARLIER_ATTEMPTS = 99
FAILED_KEEP_FACTOR = 4

HOST_LOST = error_json("HostLost", "Its host died, or did not renew its lease in time.")
_CORRUPT = error_json("PayloadError", "The job's stored arguments are corrupt, so it was not run.")


def enqueue(new: NewJob, job_id: int, now: int) -> Row:
    graph_id, handler, priority, max_attempts, backoff_ms, timeout_ms, key, delay, at, args = new
    return Row(
        job_id, WAITING, None, 0, 0, max_attempts, now + delay if at is None else at, None,
        None, None, None, None, None, None, None,
        graph_id, handler, priority, max_attempts, backoff_ms, timeout_ms, key, now, args,
    )  # fmt: skip


def is_claimable(row: Row) -> bool:
    """Whether a host may claim it, once it is due."""
    return row.state == WAITING and row.host is None


def claim(row: Row, host: str, now: int) -> Row:
    earlier = row.earlier_attempts
    if row.began_at is not None:
        earlier = json.dumps(attempts_of(row)[-_MAX_EARLIER_ATTEMPTS:])
    return row._replace(
        state=RUNNING,
        host=host,
        claims=_bounded(row.claims) + 1,
        attempt=_bounded(row.attempt) + 1,
        attempts_left=_bounded(row.attempts_left) - 1,
        began_at=now,
        stopped_at=None,
        worker_id=None,
        error=None,
        earlier_attempts=earlier,
        progress=None,
    )


def fail_as_corrupt(claimed: Row, now: int) -> Row:
    return claimed._replace(state=FAILED, host=None, ended_at=now, stopped_at=now, error=_CORRUPT)


def settle(row: Row, report: AttemptReport, now: int, jitter: float) -> Row:
    """Apply what a host says of its attempt. `jitter` is a random number from 0 to 1."""
    is_late = row.host is None
    if row.claims != report.claims or (is_late and row.error != HOST_LOST):
        return row
    verdict = report.verdict
    # Otherwise someone has cancelled the job, and perhaps retried it, and that stands.
    decides = row.state in (WAITING, FAILED) if is_late else row.state == RUNNING
    if verdict is Verdict.STILL_RUNNING:
        return row if is_late else _recorded(row, report, row.host)
    if verdict is Verdict.SUCCEEDED and decides:
        return row._replace(
            state=DONE,
            host=None,
            ended_at=now,
            began_at=report.began_at or row.began_at,
            stopped_at=report.stopped_at,
            worker_id=report.worker_id,
            error=None,
            progress=report.progress,
            result=report.result,
        )
    if verdict is Verdict.NOT_BEGUN or (verdict is Verdict.CUT_SHORT and row.max_attempts > 1):
        return row if row.state == FAILED else _refunded(row)
    row = _recorded(row, report, None)
    if not decides or row.state == FAILED:
        return row
    if verdict is Verdict.GAVE_UP:
        return row._replace(state=FAILED, ended_at=now)
    return row if is_late else _after_failure(row, now, jitter, MAX_BACKOFF_MS)


def lose(row: Row, now: int, jitter: float) -> Row:
    """Its host is gone, and nobody knows how far the attempt got."""
    row = row._replace(host=None, stopped_at=now, error=HOST_LOST)
    if row.state != RUNNING:
        return row
    return _after_failure(row, now, jitter, _MAX_BACKOFF_AFTER_LOSS_MS)


def cancel(row: Row, now: int) -> Row:
    if row.state not in (WAITING, RUNNING):
        return row
    return row._replace(state=CANCELLED, ended_at=now)


def retry(row: Row, now: int) -> Row:
    if row.state not in (FAILED, CANCELLED):
        return row
    return row._replace(state=WAITING, attempts_left=row.max_attempts, run_at=now, ended_at=None)


def expiry_times(keep_ms: float, now: int) -> dict[str, int]:
    """For each state, the time before which a job must have ended to be deleted."""
    keep = int(keep_ms * MILLISECOND)
    return {DONE: now - keep, CANCELLED: now - keep, FAILED: now - FAILED_KEEP_FACTOR * keep}


def _bounded(number: int) -> int:
    """A corrupt number must not overflow its column, which would fail the whole round's commit."""
    return number if 0 <= number < 2**62 else 0


def _recorded(row: Row, report: AttemptReport, host: str | None) -> Row:
    return row._replace(
        host=host,
        began_at=report.began_at or row.began_at,
        stopped_at=report.stopped_at,
        worker_id=report.worker_id,
        error=report.error,
        progress=report.progress,
    )


def _refunded(row: Row) -> Row:
    """As if it had not been claimed. It keeps its `run_at`, and so its place in the queue."""
    return row._replace(
        state=WAITING if row.state == RUNNING else row.state,
        host=None,
        attempt=_bounded(row.attempt) - 1,
        attempts_left=min(row.attempts_left + 1, row.max_attempts),
        began_at=None,
        stopped_at=None,
        worker_id=None,
        error=None,
        progress=None,
    )


def _after_failure(row: Row, now: int, jitter: float, max_backoff_ms: int) -> Row:
    if row.attempts_left <= 0:
        return row._replace(state=FAILED, ended_at=now)
    doublings = min(max(row.max_attempts - row.attempts_left - 1, 0), 32)
    backoff_ms = min(_bounded(row.backoff_ms) << doublings, max_backoff_ms)
    return row._replace(
        state=WAITING, run_at=now + int(backoff_ms * MILLISECOND * (1 + jitter) / 2)
    )
