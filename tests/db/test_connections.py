"""`connect` and `transaction`."""

import os
import sqlite3
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

import yatta
from yatta.db import DatabaseError, connect, transaction

SCHEMA = ["CREATE TABLE notes (text)"]


def test_the_settings(tmp_path):
    expected = {"journal_mode": "wal", "busy_timeout": 5000, "foreign_keys": 1, "synchronous": 2}
    for migrations in (None, SCHEMA, SCHEMA):
        with closing(connect(tmp_path / "app.db", migrations)) as db:
            assert {n: db.execute(f"PRAGMA {n}").fetchone()[0] for n in expected} == expected


def test_a_transaction_commits_or_rolls_back(tmp_path):
    def write(text, divisor):
        with transaction(db):
            db.execute("INSERT INTO notes VALUES (?)", [text])
            return 1 / divisor

    with closing(connect(tmp_path / "app.db", SCHEMA)) as db:
        write("kept", 1)
        with pytest.raises(ZeroDivisionError):
            write("undone", 0)
        with transaction(db), pytest.raises(sqlite3.ProgrammingError, match="SAVEPOINT"):
            write("nested", 1)
    with closing(connect(tmp_path / "app.db")) as db:
        assert db.execute("SELECT * FROM notes").fetchall() == [("kept",)]


def test_a_transaction_locks_at_once_and_connecting_needs_no_lock(tmp_path):
    with (
        closing(connect(tmp_path / "app.db", SCHEMA)) as db,
        transaction(db),
        closing(connect(tmp_path / "app.db", SCHEMA, busy_timeout_ms=0)) as other,
        pytest.raises(sqlite3.OperationalError, match="locked"),
    ):
        transaction(other).__enter__()


def test_a_commit_that_fails_releases_the_lock(tmp_path):
    schema = "CREATE TABLE t (id PRIMARY KEY, up REFERENCES t DEFERRABLE INITIALLY DEFERRED)"
    with closing(connect(tmp_path / "app.db", [schema])) as db:
        with pytest.raises(sqlite3.IntegrityError), transaction(db):
            db.execute("INSERT INTO t VALUES (1, 2)")
        assert not db.in_transaction


def test_a_lock_that_ignores_the_busy_timeout_is_waited_out(tmp_path, monkeypatch):
    file = tmp_path / "app.db"
    holder = sqlite3.connect(file, isolation_level=None, check_same_thread=False)
    with closing(holder), ThreadPoolExecutor(1) as thread:
        holder.execute("BEGIN IMMEDIATE")
        monkeypatch.setattr("yatta.db._locks.time.sleep", lambda _: holder.rollback())
        thread.submit(lambda: connect(file, SCHEMA, busy_timeout_ms=0).close()).result()
        assert not holder.in_transaction


@pytest.mark.parametrize("content", [b"x", b"name,total\n" * 100])
def test_a_file_that_is_not_a_database_is_left_alone(tmp_path, content):
    (tmp_path / "app.db").write_bytes(content)
    with pytest.raises(DatabaseError, match=r"app\.db.*not a SQLite database"):
        connect(tmp_path / "app.db", SCHEMA)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [content]


@pytest.mark.parametrize(("name", "cause"), [("", "is a folder"), ("no/app.db", "does not exist")])
def test_a_wrong_path_is_explained(tmp_path, name, cause):
    with pytest.raises(DatabaseError, match=cause):
        connect(tmp_path / name)


@pytest.mark.parametrize("exists", [False, True])
def test_a_read_only_folder_is_named_as_the_cause(exists):
    program = """if True:
        import os, sys, yatta.db
        if os.getuid() == 0:
            os.setuid(65534)  # root may write anywhere
        yatta.db.connect(sys.argv[1], ["CREATE TABLE notes (text)", "DROP TABLE notes"])
    """
    with tempfile.TemporaryDirectory() as name:  # only its owner can reach `tmp_path`
        folder = Path(name)
        if exists:
            connect(folder / "app.db", SCHEMA).close()
        before = {file: file.read_bytes() for file in folder.iterdir()}
        os.chmod(folder, 0o555)
        command = [sys.executable, "-c", program, folder / "app.db"]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        assert "its folder is read-only" in result.stderr.splitlines()[-1]
        assert {file: file.read_bytes() for file in folder.iterdir()} == before


HANDLERS = """
import yatta
from support import jobs

def setup():
    global db
    db = yatta.db.connect({file!r}, ["CREATE TABLE notes (text)"])

def write(text, door=None):
    with yatta.db.transaction(db):
        db.execute("INSERT INTO notes VALUES (?)", [text])
        if door:
            jobs.hold(door)
    return jobs.pid(), db.execute("SELECT * FROM notes").fetchall()
"""


@pytest.mark.parametrize("ending", ["interrupt", "kill"])
async def test_a_handler_that_is_stopped_rolls_back(start, door, tmp_path, ending):
    (tmp_path / "notes.py").write_text(HANDLERS.format(file=str(tmp_path / "app.db")))
    notes = yatta.define_subsystem("notes", str(tmp_path / "notes.py"), setup="setup")
    runtime = await start(notes, kill_grace_ms=60_000)
    call = runtime.submit(yatta.ref("notes", "write"), "undone", door.path)
    visitor = await door.arrival()
    if ending == "interrupt":
        call.cancel()
    else:
        visitor.kill()
        with pytest.raises(yatta.WorkerCrashError):
            await call
    pid, rows = await runtime.execute("notes", "write", "kept")
    assert rows == [("kept",)]
    assert (pid == visitor.pid) == (ending == "interrupt")
