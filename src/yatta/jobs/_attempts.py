"""Turns what the runtime says of an attempt into a report for the store, and a line for the log."""

from __future__ import annotations

import json
import logging
import traceback
from math import ceil

from yatta._errors import (
    PayloadError,
    RemoteError,
    RuntimeClosedError,
    TaskTimeoutError,
    WorkerCrashError,
    WorkerTraceback,
)
from yatta._wire.job_policy import type_name as name_of_type
from yatta._wire.json_values import BadArgumentsError, to_json
from yatta._wire.values import text_of
from yatta.jobs import _rules as rules
from yatta.jobs._errors import GiveUp
from yatta.jobs._history import Parking
from yatta.jobs._job import error_of
from yatta.jobs._producer import Claim
from yatta.jobs._rows import (
    FAILED,
    MILLISECOND,
    SECOND,
    WAITING,
    AttemptReport,
    Name,
    Row,
    Verdict,
    error_json,
)
from yatta.runtime._control import JobRun

_log = logging.getLogger("yatta")

_MAX_LOGGED_CHARS = 2_000

# Why a host stops an attempt: the type and the message of the error that it stores.
CANCELLED = "JobCancelledError", "The job was cancelled."
LAPSED = "HostLost", "Its host could not renew its lease, and so stopped it."
SHUT_DOWN = "RuntimeClosedError", "Its host was shut down before it had finished."


def news(claim: Claim) -> AttemptReport | None:
    """A report of a running attempt's worker and progress, if either has changed."""
    worker_id, progress = latest = claim.run.worker_id(), _progress(claim.run)
    if latest == claim.reported:
        return None
    claim.reported = latest
    return AttemptReport(*claim.job[:2], Verdict.STILL_RUNNING, None, None, worker_id, progress)


def outcome(claim: Claim, run: JobRun, now: float) -> AttemptReport:
    job, reply, began_at = claim.job, run.reply, run.began_at
    verdict, result, types, error, suspects = Verdict.SUCCEEDED, None, None, None, 0
    parking = None
    if isinstance(reply, str):
        result = reply
    elif isinstance(reply, tuple):
        result, types = reply
        if result is None:
            what = f"is done, but its result was not stored: {types}."
            log_job(logging.WARNING, job.id, claim.name, what)
            types = json.dumps(types[:_MAX_LOGGED_CHARS])
    elif isinstance(reply, dict):
        verdict, parking = Verdict.PARKED, Parking(**reply)
    elif reply is not None:
        return AttemptReport(job.id, job.claims, Verdict.POSTPONED, delay=ceil(reply * MILLISECOND))
    elif began_at is None and not isinstance(run.error, PayloadError):
        verdict = Verdict.REQUEUED if claim.is_requeued else Verdict.NOT_BEGUN
        return AttemptReport(job.id, job.claims, verdict)
    else:
        verdict, error, suspects = _failure(claim, run)
    began_s = began_at - claim.claimed_at if began_at and began_at > claim.claimed_at else 0
    return AttemptReport(
        job.id, job.claims, verdict, claim.stored_at + int(began_s * SECOND),
        claim.stored_at + int((now - claim.claimed_at) * SECOND), run.worker_id(),
        run.progress and _progress(run), result, types, error, suspects, 0, parking,
        job.parent_id,
    )  # fmt: skip


def log_ended(rows: list[Row]) -> None:
    """For the jobs that this host has taken over from a dead one, or has found to have expired."""
    for row in rows:
        name, what = (row.graph_id, row.handler), f"lost its host on attempt {row.attempt}"
        if row.error == rules.EXPIRED:
            log_job(logging.ERROR, row.id, name, "expired while it waited.", error_of(row))
        elif row.state == FAILED:
            log_job(logging.ERROR, row.id, name, f"{what}, and failed for good.", error_of(row))
        elif row.state == WAITING:
            log_job(logging.WARNING, row.id, name, f"{what}, and will be tried again.")


def log_job(
    level: int, job_id: int, name: Name, what: str, error: BaseException | None = None
) -> None:
    fields = {"job_id": str(job_id), "graph_id": name[0], "handler": name[1]}
    _log.log(level, "Job %s (%s.%s) %s", job_id, *name, what, exc_info=error, extra=fields)


def _failure(claim: Claim, run: JobRun) -> tuple[Verdict, str, int]:
    """Whose fault it was, the error to store, and how many are suspected of the worker's death."""
    job, error, suspects = claim.job, run.error, 0
    stopped_for = SHUT_DOWN if run.was_shut_down else claim.stopped_for
    is_crash = isinstance(error, WorkerCrashError) and run.suspects is not None
    if error is None or run.was_shut_down or (stopped_for and is_crash):
        type_name, message = stopped_for = stopped_for or CANCELLED
        verdict = Verdict.CUT_SHORT if stopped_for is SHUT_DOWN else Verdict.RAISED
        error, trace = RuntimeClosedError(message), ""
    else:
        type_name, message, trace = _describe(error)
        verdict = Verdict.GAVE_UP if _is_final(error, claim.policy.retry_on) else Verdict.RAISED
        # One that had timed out by then is a suspect too: another may have blocked their loop.
        if run.suspects is not None:
            suspects = min(run.suspects, job.max_company or 2**62)
            verdict = Verdict.RAISED if suspects == 1 else Verdict.CUT_SHORT
    if stopped_for is not CANCELLED:
        # Quoted, because the message may hold a stranger's text.
        _log_failure(claim, verdict, f"{type_name}: {message[:_MAX_LOGGED_CHARS]!r}", error)
    return verdict, error_json(type_name, message, trace), suspects


def _is_final(error: BaseException, retry_on: frozenset[str] | None) -> bool:
    """Classes are known by name, since this process may be unable to import them."""
    if isinstance(error, GiveUp | BadArgumentsError):
        return True
    is_handlers_own = isinstance(error.__cause__, WorkerTraceback)
    if (
        retry_on is None
        or not is_handlers_own
        or isinstance(error, TaskTimeoutError | WorkerCrashError)
    ):
        return False
    names = set(map(name_of_type, type(error).__mro__))
    return retry_on.isdisjoint(
        names | {error.type_name} if isinstance(error, RemoteError) else names
    )


def _log_failure(claim: Claim, verdict: Verdict, why: str, error: BaseException) -> None:
    job, name = claim.job, claim.name
    if rules.is_free(verdict, job.max_attempts):
        log_job(logging.INFO, job.id, name, f"will run again, with no attempt spent. {why}")
    elif verdict is Verdict.GAVE_UP or job.attempts_left <= 0:
        what = f"failed for good on attempt {job.attempt}. {why}"
        log_job(logging.ERROR, job.id, name, what, error)
    else:
        what = f"failed on attempt {job.attempt}, and will be tried again. {why}"
        log_job(logging.WARNING, job.id, name, what)


def _progress(run: JobRun) -> str | None:
    try:
        return None if run.progress is None else to_json(run.progress, "")[0]
    except ValueError:  # not a finite number
        return None


def _describe(error: BaseException) -> tuple[str, str, str]:
    """Its type's name, its message, and its traceback in the worker."""
    if isinstance(error, BadArgumentsError):
        return PayloadError.__name__, str(error), ""
    if isinstance(error.__cause__, WorkerTraceback):
        trace = error.__cause__.args[0]
    else:
        trace = "".join(traceback.format_exception(error))
    if isinstance(error, RemoteError):
        return error.type_name, error.message, trace
    return type(error).__name__, text_of(error), trace
