"""`yatta jobs`: looks at a queue and changes its jobs, without starting its runtime."""

from __future__ import annotations

import json
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING

import click

from yatta._admin.text import printable
from yatta._cli import job_views
from yatta._errors import YattaError
from yatta._server.config import ServeError

if TYPE_CHECKING:
    from yatta.jobs import Job, JobQueue

_app = click.option(
    "--app", default="main:jobs", metavar="MODULE:NAME", help="Where the JobQueue is."
)
_json = click.option("--json", "as_json", is_flag=True, help="Print every field, as JSON.")
_id = click.argument("job_id", metavar="ID")


@click.group(context_settings={"show_default": True})
def jobs() -> None:
    """List, show, retry and cancel durable jobs, and migrate their tables."""


@jobs.command("list")
@click.option("--state", type=click.Choice(["waiting", "running", "done", "failed", "cancelled"]))
@click.option("--limit", default=50, type=click.IntRange(1, 1000), metavar="N")
@click.option("--after", metavar="ID", help="The last id of the page before.")
@_app
@_json
def list_jobs(state: str | None, limit: int, after: str | None, app: str, as_json: bool) -> None:
    """List jobs, newest first."""
    with _opened(app) as queue:
        found = queue.blocking.list(state=state, limit=limit, after=after)
    if as_json:
        click.echo(json.dumps(list(map(job_views.as_data, found)), indent=2))
    else:
        click.echo(job_views.table(found) if found else "No jobs.")


@jobs.command()
@_id
@_app
@_json
def show(job_id: str, app: str, as_json: bool) -> None:
    """Show a job, with each attempt and its traceback, and a workflow's steps."""
    from yatta.jobs._control import queue_control_of

    with _opened(app) as queue:
        job, tree = queue.blocking.get(job_id), queue_control_of(queue).tree(job_id)
    if as_json:
        click.echo(json.dumps(job_views.as_data(job, tree), indent=2))
    else:
        click.echo(job_views.details(job, tree))


@jobs.command()
@_id
@click.option(
    "--accept-changes", is_flag=True, help="Forget the steps that a workflow passes over."
)
@_app
@_json
def retry(job_id: str, accept_changes: bool, app: str, as_json: bool) -> None:
    """Give a failed or cancelled job fresh attempts."""
    with _opened(app) as queue:
        if (state := queue.blocking.get(job_id).state) not in ("failed", "cancelled"):
            raise _error(f"Job {job_id} is {state}. Only a failed or cancelled job can be retried.")
        job = queue.blocking.retry(job_id, accept_changes=accept_changes)
    _print(job, as_json, job_views.sentence)


@jobs.command()
@_id
@_app
@_json
def cancel(job_id: str, app: str, as_json: bool) -> None:
    """Cancel a job that waits or runs, on whichever host."""
    with _opened(app) as queue:
        job = queue.blocking.cancel(job_id)
    if job.state != "cancelled":
        raise _error(f"Job {job_id} had already ended: its state is {job.state}.")
    _print(job, as_json, job_views.sentence)


# Extra arguments are refused below, since click would quote them, and one may be a URL.
@jobs.command(context_settings={"allow_extra_args": True})
@click.option(
    "--database",
    metavar="URL",
    envvar="YATTA_MIGRATE_DATABASE",
    show_envvar=True,
    help="Use this URL or SQLite file, and do not load --app. It can name the tables' owner.",
)
@_app
def migrate(database: str | None, app: str) -> None:
    """Make a queue's tables, or bring them up to this release's format."""
    from yatta.jobs import JobQueue
    from yatta.jobs._control import queue_control_of

    if click.get_current_context().args:
        raise click.UsageError("This command takes no arguments. Give a URL with --database.")
    with _explained():
        queue = _load_queue(app) if database is None else JobQueue(database)
        queue.blocking.list(limit=1)  # a queue's first use migrates it
    store = queue_control_of(queue).thread.loop().store
    click.echo(printable(store.migration.describe()))


def _print(job: Job, as_json: bool, as_text: Callable[[Job], str]) -> None:
    click.echo(json.dumps(job_views.as_data(job), indent=2) if as_json else as_text(job))


@contextmanager
def _opened(name: str) -> Iterator[JobQueue]:
    queue = _load_queue(name)
    with _explained():
        yield queue


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    # The others are a unique key that is taken or a bad URL, and a missing psycopg.
    except (YattaError, ValueError, ImportError) as error:
        raise _error(str(error)) from None


def _load_queue(name: str) -> JobQueue:
    # Imported only here, so that the other commands start quickly.
    from yatta._server.loading import load_object
    from yatta.jobs import JobQueue

    try:
        with redirect_stdout(sys.stderr):  # what the app prints must not spoil the JSON
            queue = load_object(name, "main:jobs")
    except ServeError as error:
        raise _error(f"{error} Name the queue with --app.") from None
    except Exception:
        traceback.print_exc()
        raise _error(f"{name!r} could not be imported.") from None
    if not isinstance(queue, JobQueue):
        raise _error(f"{name!r} is not a JobQueue: its type is {type(queue).__name__}.")
    return queue


def _error(message: str) -> click.ClickException:
    return click.ClickException(printable(message))
