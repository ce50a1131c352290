"""`yatta jobs`, and the mistakes that one can make with it."""

import json
import sys
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

import yatta
from jobs.fixtures.tables import restore, version_of
from jobs.postgres import free_port
from jobs.tools import ECHO, WORK, sql
from yatta._cli import main
from yatta.jobs import JobFailedError, JobQueue

HOSTILE = "\x1b[2J\r\nid        forged\u202e\x9b\0"


@pytest.fixture
def run(database, monkeypatch):
    runtime = yatta.create_runtime(subsystems=[WORK])
    app = SimpleNamespace(jobs=JobQueue(database, runtime=runtime), runtime=runtime)
    monkeypatch.setitem(sys.modules, "main", app)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(*arguments, exit_code=0):
        result = CliRunner().invoke(main, ["jobs", *arguments], catch_exceptions=False, color=True)
        assert result.exit_code == exit_code, result.output
        assert runtime.get_health().workers == ()
        return result.output

    yield run
    del app.jobs


async def test_it_lists_shows_cancels_and_retries(run, client):
    assert run("list") == "No jobs.\n"
    first, second = [(await client.enqueue(ECHO, n, é="ü")).id for n in range(2)]
    assert run("cancel", first) == f"Job {first} (work.echo) is cancelled.\n"
    rows = [line.split()[:4] for line in run("list").splitlines()[1:]]
    assert rows == [[second, "waiting", "work.echo", "0"], [first, "cancelled", "work.echo", "0"]]
    for options, expected in (
        (["--state", "cancelled"], [first]),
        (["--limit", "1"], [second]),
        (["--after", second], [first]),
    ):
        assert [each["id"] for each in json.loads(run("list", "--json", *options))] == expected
    assert 'kwargs    {"é": "ü"}' in run("show", first)
    assert json.loads(run("retry", first, "--json"))["state"] == "waiting"
    assert "is waiting. Only a failed" in run("retry", first, exit_code=1)


async def test_text_from_a_row_stays_text(run, host, database):
    jobs = await host()
    failed = await jobs.enqueue(yatta.ref("work", "give_up"))
    with pytest.raises(JobFailedError):
        await jobs.wait(failed.id)
    assert "in give_up" in run("show", failed.id)
    assert "GiveUp: no such order" in run("list")
    assert "had already ended" in run("cancel", failed.id, exit_code=1)
    done = await jobs.enqueue(ECHO, HOSTILE, "\ud800")
    await jobs.wait(done.id)
    error = json.dumps(dict.fromkeys(["type_name", "message", "traceback"], HOSTILE))
    name = HOSTILE.strip("\0")
    sql(
        database,
        f"UPDATE yatta_jobs SET error = '{error}', handler = '{name}', worker_id = '{name}'",
    )
    for arguments in ["list"], ["show", failed.id], ["show", done.id], ["retry", failed.id]:
        lines = run(*arguments).split("\n")
        assert all(line.isprintable() and not line.startswith("id        f") for line in lines)
        assert any(r"\x1b[2J" in line for line in lines)
    shown = run("show", done.id, "--json")
    assert shown.isascii()
    assert json.loads(shown)["result"] == [[HOSTILE, "\ud800"], {}]


async def test_a_retry_is_refused_while_another_job_has_its_key(run, client):
    first = await client.options(unique="a").enqueue(ECHO)
    await client.cancel(first.id)
    await client.options(unique="a").enqueue(ECHO)
    assert "same unique key" in run("retry", first.id, exit_code=1)


def test_migrate_says_what_it_did(run, database):
    restore(database, 1)
    assert run("migrate").endswith(" from format 1 to format 2.\n")
    assert "already in format 2" in run("migrate", "--database", database)
    sql(database, "UPDATE yatta_job_format SET version = 3")
    assert "Upgrade Yatta" in run("migrate", "--database", database, exit_code=1)


def test_migrate_needs_no_app_when_it_is_given_a_database(run, database, monkeypatch):
    monkeypatch.setenv("YATTA_MIGRATE_DATABASE", database)
    assert "There was no queue in " in run("migrate", "--app", "nowhere:jobs")
    assert version_of(database) == 2


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_migrate_never_shows_a_password(run, monkeypatch):
    rest = f"me:s3cret@127.0.0.1:{free_port()}/shop"
    url = f"postgresql://{rest}"
    for arguments, exit_code in (
        (["--database", url], 1),
        (["--database", f"{url}?nonsense=1"], 1),
        (["--database", f"mysql://{rest}"], 1),
        (["--database", rest], 1),
        ([f"--databse={url}"], 2),
        ([url], 2),
    ):
        assert "s3cret" not in run("migrate", *arguments, exit_code=exit_code)
    monkeypatch.setenv("YATTA_MIGRATE_DATABASE", url)
    assert "s3cret" not in run("migrate", "--help") + run("migrate", exit_code=1)


def test_mistakes_get_one_line(run, tmp_path):
    (tmp_path / "text").write_text("This is not a database. " * 100)
    sys.modules["main"].broken = JobQueue(tmp_path / "text")
    for arguments, cause in (
        (["show", "7"], "No job has the id '7'"),
        (["cancel", "\x1b"], r"No job has the id '\x1b'"),
        (["list", "--app", "nowhere:jobs"], "Cannot load the app 'nowhere:jobs'"),
        (["list", "--app", "main:runtime"], "not a JobQueue: its type is Runtime"),
        (["list", "--app", "main:broken"], "not a SQLite database"),
        (["list", "--app", "postgresql://me:secret@127.0.0.1/shop"], "not a URL: main:jobs"),
    ):
        [line] = run(*arguments, exit_code=1).splitlines()
        assert cause in line
        assert "secret" not in line
    assert "is not one of" in run("list", "--state", "lost", exit_code=2)
