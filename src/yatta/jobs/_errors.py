"""The exceptions of `yatta.jobs`. A store that fails raises `yatta.db.DatabaseError`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from yatta._errors import YattaError

if TYPE_CHECKING:
    from yatta.jobs._job import Job


class GiveUp(Exception):
    """Raised by a handler to fail its job at once, whatever attempts are left."""


class JobNotFoundError(YattaError):
    """No job has this id. It may have ended and been deleted."""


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


def not_found(job_id: object) -> JobNotFoundError:
    return JobNotFoundError(
        f"No job has the id {str(job_id)[:40]!r}. One that has ended is deleted after keep_ms."
    )
