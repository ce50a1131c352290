"""Durable jobs: once one is committed it is never lost, and it ends, whatever befalls its host.

What callers use:
    _queue.py       `JobQueue`; _blocking.py has the same methods for code with no loop
    _options.py     checks options and arguments, and makes a job that is ready to store
    _job.py         `Job`, the snapshot; _errors.py, the exceptions
    _control.py     what those share, and the interface for the server and the admin port
    _status.py      a summary of the queue, for the admin port

What decides, with no I/O and no clock:
    _rows.py        a job as it is stored
    _rules.py       how each event changes it
    _claims.py      which jobs a host claims, and how many
    _schedules.py   which ticks make a job

On the database thread, which is the only one to use the queue's connection:
    _thread.py      the thread's life; _passes.py, what it does
    _requests.py    callers' requests; _operations.py says what each does, and _waiters.py, `wait`
    _writer.py      puts many requests and a host's round into one commit
    _rounds.py      a host's round: write outcomes, fire schedules, claim
    _upkeep.py      takes over the jobs of dead hosts, and deletes old ones
    _stores/        SQLite and PostgreSQL

While a queue is entered:
    _hosting.py     starts and stops the rest
    _runner.py      on the loop: gives claimed jobs to the runtime; _attempts.py reports on each
    _lease.py       on threads of its own: keeps the host's claims, or stops their work
"""

from yatta.jobs._errors import GiveUp, JobCancelledError, JobFailedError, JobNotFoundError
from yatta.jobs._job import Job
from yatta.jobs._queue import JobQueue

__all__ = ["GiveUp", "Job", "JobCancelledError", "JobFailedError", "JobNotFoundError", "JobQueue"]
