"""Durable jobs: once one is committed it is never lost, and it ends, whatever befalls its host.

The client:
    _queue.py       `JobQueue`; _blocking.py has the same methods for code with no loop
    _view.py        what those two, and their views from `options`, have in common
    _options.py     checks options and arguments, and makes a job that is ready to store
    _context.py     what a job knows of its enqueuer
    _policies.py    `@job`, and how a host completes what it says
    _job.py         `Job`, the snapshot; _errors.py, the exceptions
    _waiting.py     `wait`, which in a handler also looks for a deadlock
    _control.py     what those share, and the interface for the server and the admin port
    _status.py      counts, for `counts` and the admin port

For an operator:
    _filter.py      which jobs are meant; _operations.py changes many at once
    _dashboard/     the web page

Workflows:
    _flow.py        `@workflow` and `Flow`; _replay.py is one run, in a worker
    _history.py     what a run is told, and what it asks for

The rules, which have no I/O and no clock:
    _rows.py        a job as it is stored
    _rules.py       how each event changes it
    _planner.py     which jobs a host claims, and how many
    _limits.py      how much room a limit has
    _schedules.py   which ticks make a job

The database loop, which is all that uses the queue's own connection:
    _loop.py        its steps; _thread.py runs them, and _calls.py is what callers ask of it
    _producer.py    claims and settles, for a host
    _upkeep.py      fires schedules, releases held jobs, takes over from dead hosts, and deletes
    _stores/        SQLite and PostgreSQL

While a queue is entered:
    _host.py        gives claimed jobs to the runtime; _attempts.py reports on each
    _lease.py       on threads of its own: keeps the host's claims, or stops their work
"""

from yatta._wire.job_policy import Later, Limit
from yatta.jobs._dashboard import dashboard
from yatta.jobs._errors import GiveUp, JobNotFoundError
from yatta.jobs._flow import Flow, Step, workflow
from yatta.jobs._job import Job, JobCancelledError, JobFailedError
from yatta.jobs._policies import job
from yatta.jobs._queue import JobQueue

__all__ = [
    "Flow",
    "GiveUp",
    "Job",
    "JobCancelledError",
    "JobFailedError",
    "JobNotFoundError",
    "JobQueue",
    "Later",
    "Limit",
    "Step",
    "dashboard",
    "job",
    "workflow",
]
