"""The life of a job. Each rule takes a row and the time, and returns the row as it should be.

    waiting ──claim──► running ──settle, lose──► done, failed, or waiting again
    waiting, running ──cancel──► cancelled
    waiting ──expire──► failed
    failed, cancelled ──retry──► waiting

- An attempt is counted when it is claimed, so a job that takes its host down still ends.
- `host` is set by a claim, and cleared only when that attempt has stopped or its host is lost.
- A report counts only if its claim is the row's latest. Applying one twice changes nothing.
- Of the jobs with one unique key, one has the key until it has ended and stopped. At most one more
  waits behind it, held.
- A job with a group waits behind the front of that group, held. `turns` brings it forward.
- When a worker dies with several tasks, none of its jobs is charged. Each runs again among at most
  half as many, until the one at fault dies alone.

A rule that has nothing to change returns the very row that it was given.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence

from yatta.jobs._rows import (
    CANCELLED,
    DONE,
    FAILED,
    ITS_STEPS,
    MILLISECOND,
    NEVER,
    RUNNING,
    WAITING,
    AttemptReport,
    NewJob,
    Row,
    Verdict,
    error_json,
    error_type_of,
)

# What a job's `hold` can be. It waits for another with its key; for those ahead of it in its group;
# at the front of its group, for room under a limit; or, as a workflow, for steps or an event.
BEHIND_KEY, BEHIND_GROUP, AT_LIMIT, IN_WORKFLOW = "unique", "turn", "limit", "workflow"

MAX_BACKOFF_MS = 3_600_000
# The job is seldom to blame for a lost host, so it waits only long enough for the jitter to part
# it from a job that was.
_MAX_BACKOFF_AFTER_LOSS_MS = 500
_MAX_EARLIER_ATTEMPTS = 99
_MAX_FREE_RERUNS = 20
FAILED_KEEP_FACTOR = 4
_HARMLESS = Verdict.NOT_BEGUN, Verdict.REQUEUED, Verdict.POSTPONED, Verdict.PARKED

HOST_LOST = error_json("HostLost", "Its host died, or did not renew its lease in time.")
EXPIRED = error_json("Expired", "It was still waiting when its expires_ms had passed.")
_ATTEMPT_START = '{"began_at": '  # no JSON string holds this, since its quotes would be escaped


def enqueue(new: NewJob, job_id: int, now: int, hold: str | None = None) -> Row:
    graph_id, handler, priority, attempts, backoff_ms, timeout_ms, key, delay, at, args = new[:10]
    run_at, group = now + delay if at is None else at, new.group_key
    return Row._make((
        job_id, WAITING, None, 0, 0, attempts, run_at, None, hold or (group and BEHIND_GROUP),
        None, None, None, None, new.expires_in and run_at + new.expires_in,
        None, new.step_key, new.generation, None, None, None, None, None, None, None, None,
        graph_id, handler, priority, attempts, backoff_ms, timeout_ms, key, now,
        group, new.failed_id, new.parent_id, new.context, None, args,
    ))  # fmt: skip


def completed(row: Row) -> Row:
    """Follows every other rule, and sets what depends on the rest.

    A job that has come back to wait is behind its group's front.
    """
    if (error_type := error_type_of(row.error)) != row.error_type:
        row = row._replace(error_type=error_type)
    if row.state != WAITING:
        ordered_in = row.ordered_in if row.ended_at is None else None
        return row._replace(hold=None, turn_at=None, ordered_in=ordered_in)
    if row.group_key is not None and row.hold is None and row.turn_at is None:
        return row._replace(hold=BEHIND_GROUP)
    return row


def turns(fronts: Sequence[int], behind: Sequence[int], wanted: int, now: int) -> Iterator[int]:
    """The `turn_at` of each of a group's next jobs that should join those at its front.

    `fronts` are their `turn_at`, and `behind` the `run_at` of the next, in order. `wanted` of them
    should be due. They go to the back of the line, where those of several groups alternate.
    """
    due = sum(each <= now for each in fronts)
    for place, run_at in enumerate(behind, due + 1):
        if run_at <= now and place <= wanted:
            yield max(run_at, now - wanted + place)
        elif place == 1 and run_at < min(fronts, default=NEVER):
            yield run_at
        else:
            return


def duplicate_of(new: NewJob, rivals: Sequence[Row]) -> Row | None:
    """The job that stands for `new`, among those with its key that have not ended and stopped."""
    live = sorted((row for row in rivals if row.ended_at is None), key=lambda row: -row.id)
    if new.on_duplicate == "skip":
        return live[0] if live else None
    found = next((row for row in live if not has_begun(row)), None)
    if found and new.on_duplicate == "replace" and (found.graph_id, found.handler) != new[:2]:
        raise ValueError(
            f"Job {found.id} has this unique key, and is for {found.graph_id}.{found.handler}. "
            f"It cannot be replaced by a job for {new.graph_id}.{new.handler}."
        )
    return found


def has_begun(row: Row) -> bool:
    """For a job with a unique key. One that was retried behind another starts afresh."""
    return row.claims > 0 and row.hold != BEHIND_KEY


def is_claimable(row: Row) -> bool:
    """Whether a host may claim it, once it is due."""
    return row.state == WAITING and row.host is None and row.hold is None


def archived_attempts(row: Row) -> str:
    """For a claim: `earlier_attempts` with the last attempt added. It parses neither."""
    earlier, error = row.earlier_attempts or "", row.error or ""
    entries = earlier[1:-1].split(f", {_ATTEMPT_START}") if earlier[:2] == "[{" else []
    entries[1:] = (_ATTEMPT_START + each for each in entries[1:])
    times = {"began_at": row.began_at, "stopped_at": row.stopped_at, "worker_id": row.worker_id}
    entries.append(f'{json.dumps(times)[:-1]}, "error": {error if error[:1] == "{" else "null"}}}')
    return f"[{', '.join(entries[-_MAX_EARLIER_ATTEMPTS:])}]"


def is_free(verdict: Verdict, max_attempts: int) -> bool:
    """Whether an attempt that ends so is not counted. With one attempt, a job begins only once."""
    return verdict in _HARMLESS or (verdict is Verdict.CUT_SHORT and max_attempts > 1)


def settle(row: Row, report: AttemptReport, now: int, jitter: float) -> Row:
    """Apply what a host says of its attempt. `jitter` is a random number from 0 to 1."""
    is_late = row.host in (None, ITS_STEPS)
    if row.claims != report.claims or (is_late and row.error != HOST_LOST):
        return row
    if row.state == FAILED and row.parent_id is not None:
        return row  # its workflow may have seen that
    verdict = report.verdict
    # Otherwise someone has cancelled the job, and perhaps retried it, and that stands.
    decides = row.state in (WAITING, FAILED) if is_late else row.state == RUNNING
    if verdict is Verdict.STILL_RUNNING:
        return row if is_late else _recorded(row, report, row.host)
    if verdict is Verdict.SUCCEEDED and decides:
        return _recorded(row, report, None)._replace(
            state=DONE, ended_at=now, result=report.result, result_types=report.result_types
        )
    if verdict is Verdict.POSTPONED and row.state == RUNNING:
        row = row._replace(run_at=now + report.delay, max_company=None, requeues=None)
    if report.suspects:
        half = min((report.suspects + 1) // 2, 2 ** (_MAX_FREE_RERUNS - 1))
        row = row._replace(max_company=half)
    if is_free(verdict, row.max_attempts):
        return row if row.state == FAILED else _refunded(row, verdict is Verdict.REQUEUED)
    row = _recorded(row, report, None)
    if not report.suspects:
        row = row._replace(max_company=None)  # it has run without taking its worker down
    if not decides or row.state == FAILED:
        return row
    if verdict is Verdict.GAVE_UP:
        return row._replace(state=FAILED, ended_at=now)
    return row if is_late else _after_failure(row, now, jitter, MAX_BACKOFF_MS)


def park(row: Row, waits_for: str, until: int | None) -> Row:
    """A workflow that gets as far as a wait has all its attempts again, however long it lives."""
    return _refunded(row, False)._replace(
        attempts_left=row.max_attempts,
        max_company=None,
        requeues=None,
        expires_at=None,
        waits_for=waits_for,
        hold=IN_WORKFLOW if until is None else None,
        run_at=NEVER if until is None else until,
    )


def stopping_with_steps(old: Row, new: Row) -> Row:
    """Until its steps have stopped, a workflow keeps its key, and its parent waits."""
    if new is old or new.waits_for is None or new.host not in (None, ITS_STEPS):
        return new
    return new._replace(host=ITS_STEPS if new.state in (FAILED, CANCELLED) else None)


def wake(row: Row, now: int) -> Row:
    """What a parked workflow waits for has come."""
    is_parked = row.run_at > now and row.began_at is None
    if row.state != WAITING or row.host is not None or not is_parked:
        return row
    return row._replace(hold=None, turn_at=None, run_at=now)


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


def expire(row: Row, now: int) -> Row:
    """One that waits after a failed attempt has begun, and does not expire."""
    if row.state != WAITING or row.host or row.error or not row.expires_at or row.expires_at > now:
        return row
    return row._replace(state=FAILED, ended_at=now, began_at=now, stopped_at=now, error=EXPIRED)


def retry(row: Row, rivals: Sequence[Row], now: int) -> Row:
    """`rivals` are the other jobs with its key that have not ended and stopped."""
    if row.state not in (FAILED, CANCELLED):
        return row
    if holder := next((each for each in rivals if each.ended_at is None), None):
        raise ValueError(
            f"Job {row.id} cannot be retried while job {holder.id}, "
            f"which has the same unique key, is {holder.state}."
        )
    hold = BEHIND_KEY if rivals else None
    return row._replace(
        state=WAITING, attempts_left=row.max_attempts, run_at=now, ended_at=None, hold=hold,
        expires_at=None,
    )  # fmt: skip


def prune_times(keep_ms: float, now: int) -> dict[str, int]:
    """For each state, the time before which a job must have ended to be deleted."""
    keep = int(keep_ms * MILLISECOND)
    return {DONE: now - keep, CANCELLED: now - keep, FAILED: now - FAILED_KEEP_FACTOR * keep}


def _bounded(number: int | None) -> int:
    """A corrupt number must not overflow its column, which would fail every job in the commit."""
    return number if number and 0 < number < 2**62 else 0


def _recorded(row: Row, report: AttemptReport, host: str | None) -> Row:
    return row._replace(
        host=host,
        began_at=report.began_at or row.began_at,
        stopped_at=report.stopped_at,
        worker_id=report.worker_id,
        error=report.error,
        progress=report.progress,
    )


def _refunded(row: Row, is_requeued: bool) -> Row:
    """As if it had not been claimed. It keeps its `run_at`, and so its place in the queue."""
    return row._replace(
        state=WAITING if row.state == RUNNING else row.state,
        host=None,
        attempt=_bounded(row.attempt) - 1,
        attempts_left=min(row.attempts_left + 1, row.max_attempts),
        requeues=_bounded(row.requeues) + 1 if is_requeued else row.requeues,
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
    run_at = now + int(backoff_ms * MILLISECOND * (1 + jitter) / 2)
    return row._replace(state=WAITING, run_at=run_at, requeues=None)
