"""The tables, as numbered steps. A new queue takes them all. See docs/reference/job-format.md.

A step that has been released never changes. Each store runs the steps that it lacks in one
transaction, so one that is killed leaves the format whole.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from yatta.db import DatabaseError
from yatta.jobs._rules import BEHIND_GROUP, BEHIND_KEY, HOST_LOST

FORMAT_VERSION = 2

# The conditions of partial indexes. A statement must repeat one exactly to use its index.
CLAIMABLE = "state = 'waiting' AND host IS NULL AND hold IS NULL AND group_key IS NULL"
CLAIMABLE_FRONT = "turn_at IS NOT NULL AND hold IS NULL"
AT_FRONT = "turn_at IS NOT NULL"
BEHIND_FRONT = f"hold = '{BEHIND_GROUP}' AND host IS NULL"
IN_GROUP = f"group_key IS NOT NULL AND state = 'waiting' AND coalesce(hold, '') <> '{BEHIND_KEY}'"
UNENDED_STEP = "parent_id IS NOT NULL AND (ended_at IS NULL OR host IS NOT NULL)"
ENDED_ROOT = "ended_at IS NOT NULL AND parent_id IS NULL"
FAILED_STEP = "state = 'failed' AND parent_id IS NOT NULL"
MAY_EXPIRE = "expires_at IS NOT NULL AND state = 'waiting' AND host IS NULL AND error IS NULL"
HAS_KEY = "unique_key IS NOT NULL AND (state IN ('waiting', 'running') OR host IS NOT NULL)"


class FormatChange(NamedTuple):
    """What a store did to its tables when it connected."""

    place: str
    from_version: int | None = FORMAT_VERSION  # None if there were no tables

    def describe(self) -> str:
        now = f"format {FORMAT_VERSION}"
        if self.from_version is None:
            return f"There was no queue in {self.place}. Made an empty one, in {now}."
        if self.from_version == FORMAT_VERSION:
            return f"The jobs in {self.place} are already in {now}. Nothing was changed."
        return f"Migrated the jobs in {self.place} from format {self.from_version} to {now}."


def steps_from(
    version: int | None, place: str, live_hosts: Callable[[], list[str]], *, is_sqlite: bool
) -> Iterator[str]:
    """The statements that bring a queue up to date, from a format or from nothing."""
    if version is not None and not is_older(version):
        check_format(version, place)
        return
    if version:
        refuse_beside(live_hosts(), version, place)
    for step in (_format_1, _format_2)[version or 0 :]:
        yield from step(is_sqlite)
    yield "DELETE FROM yatta_job_format"
    yield f"INSERT INTO yatta_job_format (version) VALUES ({FORMAT_VERSION})"


def is_older(version: object) -> bool:
    return version in range(1, FORMAT_VERSION)


def refuse_beside(hosts: Sequence[str], version: int, place: str) -> None:
    """Such a host could not store the outcomes of the jobs that it is running."""
    if hosts:
        raise DatabaseError(
            f"The jobs in {place} are in format {version}, and cannot move to format "
            f"{FORMAT_VERSION} while hosts of an older Yatta are running them: {', '.join(hosts)}. "
            "Nothing was changed. Stop those hosts, and try again."
        )


def check_format(version: object, place: str) -> None:
    if version != FORMAT_VERSION:
        # An older format gets here only if a backup is restored under an open connection.
        advice = "Run `yatta jobs migrate`" if is_older(version) else "Upgrade Yatta"
        raise DatabaseError(
            f"The jobs in {place} are in format {version!r}, and this release of Yatta works in "
            f"format {FORMAT_VERSION}. Nothing was changed. {advice}."
        )


def _format_1(is_sqlite: bool) -> Iterator[str]:
    def columns(*declared: str) -> str:
        return ", ".join(map(_checked, declared) if is_sqlite else declared)

    # JSON is kept as text, because `jsonb` refuses NUL and does not keep the order of keys.
    yield "CREATE TABLE IF NOT EXISTS yatta_jobs ({}, {}, {}){}".format(
        _serial_id(is_sqlite),
        columns(
            "state text NOT NULL", "host text", "claims bigint NOT NULL",
            "attempt bigint NOT NULL", "attempts_left bigint NOT NULL", "run_at bigint NOT NULL",
            "ended_at bigint", "began_at bigint", "stopped_at bigint",
            'graph_id text COLLATE "C" NOT NULL', 'handler text COLLATE "C" NOT NULL',
            "priority integer NOT NULL", "max_attempts bigint NOT NULL",
            "backoff_ms bigint NOT NULL", "timeout_ms bigint", "enqueued_at bigint NOT NULL",
            'unique_key text COLLATE "C"',
        ),
        "worker_id TEXT, progress TEXT, error TEXT, earlier_attempts TEXT, "
        "arguments TEXT NOT NULL, result TEXT",
        "" if is_sqlite else " WITH (autovacuum_vacuum_scale_factor = 0.02)",
    )  # fmt: skip
    # Format 1 also had four indexes that the next step replaces.
    yield "CREATE INDEX IF NOT EXISTS yatta_jobs_held ON yatta_jobs (host) WHERE host IS NOT NULL"
    rest = columns("definition text NOT NULL", "settled_until bigint NOT NULL", "job_id bigint")
    yield f"CREATE TABLE IF NOT EXISTS yatta_job_schedules (name TEXT NOT NULL PRIMARY KEY, {rest})"
    if not is_sqlite:
        yield (
            "CREATE TABLE yatta_job_hosts (id text PRIMARY KEY, machine text, "
            "pid integer NOT NULL, expires_at bigint NOT NULL)"
        )
    yield "CREATE TABLE IF NOT EXISTS yatta_job_format (version INTEGER PRIMARY KEY)"


def _format_2(is_sqlite: bool) -> Iterator[str]:
    # No new column has a default or a check, so adding it reads and rewrites no row.
    key = "text" if is_sqlite else 'text COLLATE "C"'
    added = {
        "yatta_jobs": (
            "hold text", "max_company bigint", "requeues bigint", "result_types text",
            "defaulted integer", f"group_key {key}", "turn_at bigint", f"limit_name {key}",
            f"ordered_in {key}", "expires_at bigint", "failed_id bigint", "context text",
            "parent_id bigint", f"step_key {key}", "generation bigint", "waits_for text",
            f"error_type {key}",
        ),
        "yatta_job_schedules": (
            "job_definition text", "graph_id text", "cron text", "timezone text",
            "undeclared_until bigint",
        ),
        **(
            {"yatta_job_format": ("reserved_id bigint",)}
            if is_sqlite
            else {"yatta_job_hosts": ("handlers text",)}
        ),
    }  # fmt: skip
    for table, columns in added.items():
        yield from (f"ALTER TABLE {table} ADD COLUMN {column}" for column in columns)
    # In format 1, a cancelled job gave up its key before it had stopped. Its host is gone by now.
    yield (
        f"UPDATE yatta_jobs SET host = NULL, error = '{HOST_LOST}', stopped_at = ended_at "
        "WHERE host IS NOT NULL AND unique_key IS NOT NULL AND ended_at IS NOT NULL"
    )
    # An error's JSON begins {"type_name": ", in 15 characters.
    length = "instr(substr(error, 16), '\"')" if is_sqlite else "strpos(substr(error, 16), '\"')"
    yield (
        f"UPDATE yatta_jobs SET error_type = substr(substr(error, 16, {length} - 1), 1, 200) "
        f'WHERE substr(error, 1, 15) = \'{{"type_name": "\' AND {length} > 1'
    )
    section = "state, graph_id, handler"
    line, is_behind = "graph_id, handler, priority", f"(coalesce(hold, '') = '{BEHIND_KEY}')"
    for kind, name, on in (
        ("INDEX", "claimable", f"({line}, run_at, id) WHERE {CLAIMABLE}"),
        ("UNIQUE INDEX", "unique", f"(unique_key, {is_behind}) WHERE {HAS_KEY}"),
        ("INDEX", "turns", f"({line}, turn_at, id) WHERE {CLAIMABLE_FRONT}"),
        ("INDEX", "fronts", f"(group_key, {line}) WHERE {AT_FRONT}"),
        ("INDEX", "behind", f"(group_key, {line}, run_at, id) WHERE {BEHIND_FRONT}"),
        ("INDEX", "in_group", f"(group_key, graph_id, handler, run_at, id) WHERE {IN_GROUP}"),
        ("INDEX", "ordered", "(ordered_in, group_key) WHERE ordered_in IS NOT NULL"),
        ("INDEX", "expiring", f"(expires_at) WHERE {MAY_EXPIRE}"),
        ("INDEX", "ended", f"(state, ended_at) WHERE {ENDED_ROOT}"),
        ("INDEX", "by_state", f"({section}, id, run_at)"),
        ("INDEX", "by_error", f"({section}, error_type, id, run_at) WHERE error_type IS NOT NULL"),
        ("INDEX", "by_group", "(group_key) WHERE group_key IS NOT NULL"),
        ("INDEX", "failed_steps", f"(ended_at) WHERE {FAILED_STEP}"),
        ("INDEX", "followers", f"(graph_id, handler) WHERE hold = '{BEHIND_KEY}'"),
        ("INDEX", "unended", f"(parent_id, id) WHERE {UNENDED_STEP}"),
        ("UNIQUE INDEX", "steps", "(parent_id, step_key) WHERE parent_id IS NOT NULL"),
    ):
        yield f"DROP INDEX IF EXISTS yatta_jobs_{name}"
        yield f"CREATE {kind} yatta_jobs_{name} ON yatta_jobs {on}"
    serial = _serial_id(is_sqlite)
    tables = {
        "yatta_job_hints": (
            f"{serial}, unique_key {key}, graph_id {key}, handler {key}, priority integer, "
            f"group_key {key}, workflow_id bigint"
        ),
        "yatta_job_handlers": (
            f"graph_id {key} NOT NULL, handler {key} NOT NULL, limit_name {key}, on_failure text, "
            "PRIMARY KEY (graph_id, handler)"
        ),
        "yatta_job_limits": f"name {key} PRIMARY KEY, definition text NOT NULL, starts text",
        "yatta_job_events": (
            f"job_id bigint NOT NULL, name {key} NOT NULL, number bigint NOT NULL, value text, "
            "PRIMARY KEY (job_id, name, number)"
        ),
        "yatta_job_pauses": f"name {key} PRIMARY KEY, paused_at bigint NOT NULL",
    }
    for table, declared in tables.items():
        yield f"CREATE TABLE {table} ({declared})"
    if not is_sqlite:
        yield from (_COPY_ACCESS.format(table=table) for table in tables)


# Whoever could use or alter the queue before a migration still can, whichever role has run it.
_COPY_ACCESS = """
DO $$ DECLARE given record; BEGIN
    BEGIN
        EXECUTE 'ALTER TABLE {table} OWNER TO '
            || (SELECT relowner::regrole::text FROM pg_class WHERE oid = 'yatta_jobs'::regclass);
    EXCEPTION WHEN insufficient_privilege THEN
        NULL;  -- That role may no longer create tables here. The grants are enough to run jobs.
    END;
    FOR given IN
        SELECT privilege_type, coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC') AS who
        FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
        WHERE oid = 'yatta_jobs'::regclass
    LOOP
        EXECUTE 'GRANT ' || given.privilege_type || ' ON {table} TO ' || given.who;
    END LOOP;
END $$"""


def _serial_id(is_sqlite: bool) -> str:
    return f"id {'INTEGER' if is_sqlite else 'bigint GENERATED BY DEFAULT AS IDENTITY'} PRIMARY KEY"


def _checked(column: str) -> str:
    """SQLite lets any column hold anything, unless it is told not to."""
    name, declared, *_ = column.split()
    kind = "text" if declared == "text" else "integer"
    or_null = "" if column.endswith("NOT NULL") else f" OR {name} IS NULL"
    return f"{name} {kind.upper()} CHECK (typeof({name}) = '{kind}'{or_null})"
