"""An attempt while this host runs it, and the reports that say how it is going."""

from __future__ import annotations

import logging
import traceback
from collections.abc import Callable

from yatta._errors import PayloadError, RemoteError, WorkerCrashError, WorkerTraceback
from yatta._wire.json_values import UNSTORED, to_json
from yatta._wire.values import text_of
from yatta.jobs._claims import patience_s
from yatta.jobs._errors import GiveUp
from yatta.jobs._rounds import Claim
from yatta.jobs._rows import SECOND, AttemptReport, Verdict, error_json
from yatta.runtime._control import JobRun

_log = logging.getLogger("yatta")

# Why a host stops an attempt, as the errors that it stores.
CANCELLED = error_json("JobCancelledError", "The job was cancelled.")
LAPSED = error_json("HostLost", "Its host could not renew its lease, and so stopped it.")
SHUT_DOWN = error_json("RuntimeClosedError", "Its host was shut down before it had finished.")


class LiveAttempt:
    __slots__ = ("_is_ahead", "_on_stopped", "_reported", "_stopped_for", "claim", "run")
    run: JobRun

    def __init__(self, claim: Claim, on_stopped: Callable[[LiveAttempt], None]) -> None:
        self.claim = claim
        self._on_stopped = on_stopped
        self._is_ahead = claim.is_ahead
        self._stopped_for: str | None = None
        self._reported: tuple[str | None, str | None] = None, None

    def on_stopped(self, _: JobRun) -> None:
        self._on_stopped(self)

    def give_back_if_ahead(self) -> None:
        """If it has still not begun, another host may have a place for it."""
        if self._is_ahead:
            self._is_ahead = False
            self.run.withdraw()

    def is_stuck(self, now: float, linger_ms: float) -> bool:
        """Whether it has waited for a worker for so long that another host should have a chance."""
        waited_s = now - self.claim.claimed_at - linger_ms / 1000
        return self.run.worker_id() is None and waited_s > patience_s(self.claim.row)

    def stop(self, why: str) -> None:
        self._stopped_for = self._stopped_for or why
        self.run.cancel()

    def kill(self, why: str, reason: str) -> None:
        """Any thread."""
        self._stopped_for = self._stopped_for or why
        self.run.kill_worker(reason)

    def news(self) -> AttemptReport | None:
        """A report of its worker and its progress, if either has changed."""
        worker_id, progress = latest = self.run.worker_id(), self._progress()
        if latest == self._reported:
            return None
        self._reported, row = latest, self.claim.row
        return AttemptReport(
            row.id, row.claims, Verdict.STILL_RUNNING, None, None, worker_id, progress
        )

    def outcome(self) -> AttemptReport:
        run, row = self.run, self.claim.row
        result, error = run.result, None
        if result is not None:
            verdict = Verdict.SUCCEEDED
            if result.startswith(UNSTORED):
                _log.warning("%s is done, but its result was not stored: %s.", self, result[1:])
                result = None
        elif not run.has_begun and not isinstance(run.error, PayloadError):
            return AttemptReport(row.id, row.claims, Verdict.NOT_BEGUN)
        else:
            verdict, error = self._failure()
        began_at = self._stored_time(run.began_at)
        return AttemptReport(
            row.id, row.claims, verdict, began_at, self._stored_time(run.stopped_at),
            run.worker_id(), self._progress(), result, error,
        )  # fmt: skip

    def refusal(self, error: Exception) -> AttemptReport:
        row = self.claim.row
        stored = error_json(*_describe(error))
        return AttemptReport(
            row.id, row.claims, Verdict.RAISED, stopped_at=row.began_at, error=stored
        )

    def __str__(self) -> str:
        row = self.claim.row
        return f"Job {row.id} ({row.graph_id}.{row.handler})"

    def _failure(self) -> tuple[Verdict, str]:
        error, why = self.run.error, self._stopped_for
        if self.run.was_shut_down:
            return Verdict.CUT_SHORT, SHUT_DOWN
        if error is None or (why and isinstance(error, WorkerCrashError)):
            return Verdict.CUT_SHORT if why is SHUT_DOWN else Verdict.RAISED, why or CANCELLED
        type_name, message, trace = _describe(error)
        _log.warning("%s raised %s on attempt %d.", self, type_name, self.claim.row.attempt)
        verdict = Verdict.GAVE_UP if isinstance(error, GiveUp) else Verdict.RAISED
        return verdict, error_json(type_name, message, trace)

    def _progress(self) -> str | None:
        try:
            return None if self.run.progress is None else to_json(self.run.progress)
        except ValueError:  # not a finite number
            return None

    def _stored_time(self, time: float) -> int:
        assert self.claim.row.began_at is not None
        return self.claim.row.began_at + int(max(time - self.claim.claimed_at, 0) * SECOND)


def _describe(error: BaseException) -> tuple[str, str, str]:
    """Its type's name, its message, and its traceback in the worker."""
    if isinstance(error.__cause__, WorkerTraceback):
        trace = error.__cause__.args[0]
    else:
        trace = "".join(traceback.format_exception(error))
    if isinstance(error, RemoteError):
        return error.type_name, error.message, trace
    return type(error).__name__, text_of(error), trace
