"""`yatta jobs`, and the mistakes that one can make with it."""

import json
import sys
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

import yatta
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
