"""Makes a task commit or roll back with the transaction in which it was enqueued.

If the queue is in that transaction's database, the job is written through the same connection.
If it is elsewhere, the job gets its id at once, and is written after the commit.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections

from yatta.jobs import Job, JobQueue
from yatta.jobs._control import queue_control_of
from yatta.runtime._control import Ref


@dataclass(frozen=True, slots=True)
class PendingJob:
    jobs: JobQueue
    options: dict[str, Any]
    handler: Ref
    args: list[Any]
    kwargs: dict[str, Any]

    def enqueue(self, connection: object = None) -> Job:
        view = self.jobs.blocking.options(connection=connection, **self.options)
        return view.enqueue(self.handler, *self.args, **self.kwargs)

    async def aenqueue(self) -> Job:
        view = self.jobs.options(**self.options)
        return await view.enqueue(self.handler, *self.args, **self.kwargs)


def enqueue_in_transaction(pending: PendingJob, alias: str | None) -> Job | None:
    """None if Django's connections have no part in it, and so the caller is to store the job."""
    if not queue_control_of(pending.jobs).is_scratch():
        database = connections[alias] if alias else _database_of_queue(pending.jobs)
        if database is not None:
            return _enqueue_through(database, pending)
    if _will_run_commit_hooks(database := connections[alias or DEFAULT_DB_ALIAS]):
        return _enqueue_on_commit(database, pending)
    return None


def _database_of_queue(jobs: JobQueue) -> Any:
    """The one among this thread's open connections that should write to the queue, if any."""
    opened = [each for each in connections.all(initialized_only=True) if each.connection]
    candidates = [each for each in opened if not each.autocommit]
    if not connections[DEFAULT_DB_ALIAS].in_atomic_block:
        # Even outside a transaction, a SQLite connection that is part of the way through a query's
        # rows can no longer write once another connection has.
        candidates += [each for each in opened if each.autocommit and each.vendor == "sqlite"]
    for database in candidates:
        database.validate_no_broken_transaction()
        with database.wrap_database_errors:
            if queue_control_of(jobs).can_enqueue_through(database.connection):
                return database
    return None


def _enqueue_through(database: Any, pending: PendingJob) -> Job:
    database.validate_no_broken_transaction()
    # Opening a cursor is how Django connects, checks the thread, and replaces a dead socket.
    with database.cursor(), database.wrap_database_errors:
        return pending.enqueue(database.connection)


def _will_run_commit_hooks(database: Any) -> bool:
    # The blocks that a `TestCase` puts around a test never commit, and are not the project's own.
    is_in_atomic = any(not block._from_testcase for block in database.atomic_blocks)
    return is_in_atomic and database.commit_on_exit  # which is false if autocommit is off


def _enqueue_on_commit(database: Any, pending: PendingJob) -> Job:
    database.validate_no_broken_transaction()
    queue = queue_control_of(pending.jobs)
    options = queue.defaults.overridden(**pending.options)
    new = options.new_job(
        queue.ref_of(pending.handler), pending.args, pending.kwargs, queue.context()
    )
    job, store = queue.reserve(new)

    def store_task() -> None:
        try:
            store()
        except Exception as error:
            error.add_note(
                f"The transaction has committed, but storing its task {job.handler} (id {job.id}) "
                "failed. Django now skips the rest of its on_commit callbacks, so no task that it "
                "enqueued later was stored. To rule this out, keep the queue in the same database."
            )
            raise

    database.on_commit(store_task)
    return job
