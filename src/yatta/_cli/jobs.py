"""`yatta jobs`: looks at a queue and changes its jobs, without starting its runtime."""

from __future__ import annotations

import json
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, TypeVar, cast

import click

from yatta._admin.text import plural, printable
from yatta._cli import job_views
from yatta._errors import YattaError
from yatta._server.config import ServeError

if TYPE_CHECKING:
    from yatta.jobs import Job, JobQueue
    from yatta.jobs._control import Filters

F = TypeVar("F", bound=Callable[..., Any])

_app = click.option(
    "--app", default="main:jobs", metavar="MODULE:NAME", help="Where the JobQueue is."
)
_json = click.option("--json", "as_json", is_flag=True, help="Print every field, as JSON.")
_id = click.argument("job_id", metavar="ID")


def _filters(command: F) -> F:
    for option in (
        click.option(
            "--error", metavar="TYPE", help="That of its latest attempt, such as KeyError."
        ),
        click.option("--parent", metavar="ID", help="The workflow of which it is a step."),
        click.option("--group", metavar="NAME"),
        click.option("--handler", metavar="NAME", help="Such as mail.send, or mail for them all."),
        click.option(
            "--state", type=click.Choice(["waiting", "running", "done", "failed", "cancelled"])
        ),
    ):
        command = option(command)
    return command


@click.group(context_settings={"show_default": True})
def jobs() -> None:
    """Look at durable jobs, change them, and migrate their tables."""


@jobs.command("list")
@_filters
@click.option("--limit", default=50, type=click.IntRange(1, 1000), metavar="N")
@click.option("--after", metavar="ID", help="The last id of the page before.")
@_app
@_json
def list_jobs(limit: int, after: str | None, app: str, as_json: bool, **filters: Any) -> None:
    """List jobs, newest first."""
    with _opened(app) as queue:
        found = queue.blocking.list(limit=limit, after=after, **filters)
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


def _add_bulk_command(action: str, done: str, summary: str) -> None:
    @jobs.command(f"{action}-all", help=f"{summary} It needs a filter.")
    @_filters
    @click.option("--yes", is_flag=True, help="Do not ask first.")
    @_app
    def command(yes: bool, app: str, **filters: Any) -> None:
        from yatta.jobs._control import queue_control_of

        if not any(filters.values()):
            raise click.UsageError("Give --state, --handler, --group, --parent or --error.")
        with _opened(app) as queue:
            seen, apply = queue_control_of(queue).preview(action, cast("Filters", filters))
            click.echo(f"This would {action} {plural(seen.jobs, 'job')}.")
            if seen.steps:
                click.echo(f"It passes over {plural(seen.steps, 'step')}: {action} the workflows.")
            if seen.jobs and (yes or click.confirm("Go on?", abort=True)):
                click.echo(f"{done} {plural(apply(), 'job')}.")


_add_bulk_command("retry", "Retried", "Give failed and cancelled jobs fresh attempts.")
_add_bulk_command("cancel", "Cancelled", "Cancel jobs that wait or run.")
_add_bulk_command("delete", "Deleted", "Delete jobs that have ended, with their steps.")


@jobs.command()
@_app
@_json
def counts(app: str, as_json: bool) -> None:
    """Count each handler's jobs, and say why any are held."""
    with _opened(app) as queue:
        found = {name: asdict(each) for name, each in queue.blocking.counts().items()}
    click.echo(json.dumps(found, indent=2) if as_json else job_views.counts(found) or "No jobs.")


@jobs.command()
@click.argument("handler")
@_app
def pause(handler: str, app: str) -> None:
    """Have no host begin the jobs of a handler, or of a subsystem. Running ones go on."""
    with _opened(app) as queue:
        queue.blocking.pause(handler)
        is_known = any(f"{name}.".startswith(f"{handler}.") for name in queue.blocking.counts())
    doubt = "" if is_known else " No job or host has that name: check its spelling."
    click.echo(f"Paused {handler}.{doubt}")


@jobs.command()
@click.argument("handler")
@_app
def resume(handler: str, app: str) -> None:
    """Undo a pause."""
    from yatta.jobs._control import queue_control_of

    with _opened(app) as queue:
        before = queue_control_of(queue).pauses()
        queue.blocking.resume(handler)
        after = queue_control_of(queue).pauses()
    outcome = f"{handler} was not paused." if after == before else f"Resumed {handler}."
    click.echo(printable(f"{outcome} Paused now: {', '.join(after) or 'nothing'}."))


@jobs.command(context_settings={"ignore_unknown_options": True})  # a value may be -1
@_id
@click.argument("name")
@click.argument("value", default="null")
@_app
def send(job_id: str, name: str, value: str, app: str) -> None:
    """Give a workflow the event NAME. VALUE is JSON."""
    from yatta.jobs._control import awaited_by, event_value

    with _opened(app) as queue:
        job = queue.blocking.send(job_id, name, event_value(value))
    doubt = f" It still waits for {awaited}." if (awaited := awaited_by(job)) else ""
    click.echo(printable(f"Sent {name} to job {job_id}.{doubt}"))


@jobs.command()
@click.option("--port", default=0, type=click.IntRange(0, 65535), help="0 takes any that is free.")
@click.option("--read-only", is_flag=True, help="Allow no action.")
@_app
def dashboard(port: int, read_only: bool, app: str) -> None:
    """Serve the dashboard on this machine alone, at an address with a random token."""
    from yatta._cli.dashboard import serve

    with _opened(app) as queue:
        queue.blocking.list(limit=1)  # so that a database that cannot be used is an error here
    serve(queue, port, read_only)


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
