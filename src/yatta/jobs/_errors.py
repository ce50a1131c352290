"""The exceptions of `yatta.jobs` that hold no `Job`. A store that fails raises `DatabaseError`."""

from __future__ import annotations

from yatta._errors import YattaError


class GiveUp(Exception):
    """Raised by a handler to fail its job at once, whatever attempts are left."""


class WorkflowChanged(YattaError):
    """A run has asked for another step in place of one that it had taken."""


class JobNotFoundError(YattaError):
    """No job has this id. It may have ended and been deleted."""


def not_found(job_id: object) -> JobNotFoundError:
    return JobNotFoundError(
        f"No job has the id {str(job_id)[:40]!r}. One that has ended is deleted after keep_ms."
    )
