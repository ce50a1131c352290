"""Checkpoints on a version of SQLite that has the WAL-reset bug."""

import itertools
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from subprocess import PIPE

import pytest

from yatta import TaskInterrupted
from yatta.db import connect, transaction
from yatta.db._checkpoints import AUTOCHECKPOINT_PAGES, CHECKPOINT_PAGES, has_wal_reset_bug

PAGE_BYTES = 4096
# For each line of input, says whether another process holds the write lock.
OBSERVER = """
import fcntl, sys

for _ in sys.stdin:
    with open(sys.argv[1] + "-shm", "r+b") as shm:
        try:
            fcntl.lockf(shm, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 120)
            answer = "free"
        except OSError:
            answer = "held"
    print(answer, flush=True)
"""
WRITER = """
import sys, yatta.db

yatta.db._transaction.HAS_WAL_RESET_BUG = True
db = yatta.db.connect(sys.argv[1], busy_timeout_ms=60_000)
for _ in range(100):
    with yatta.db.transaction(db):
        db.execute("INSERT INTO notes VALUES (zeroblob(20 * 4096))")
"""


def set_affected(monkeypatch, is_affected):
    for module in ("_connect", "_transaction"):
        monkeypatch.setattr(f"yatta.db.{module}.HAS_WAL_RESET_BUG", is_affected)


@pytest.fixture
def file(tmp_path, monkeypatch):
    set_affected(monkeypatch, True)
    file = tmp_path / "app #1?.db"
    connect(file, ["CREATE TABLE notes (text)"]).close()
    return file


@pytest.fixture(params=[connect, sqlite3.connect], ids=["yatta", "plain"])
def db(request, file):
    with closing(request.param(file)) as db:
        yield db


def insert(db, pages):
    db.execute("INSERT INTO notes VALUES (zeroblob(?))", [pages * PAGE_BYTES])


def write(db, pages, times=1):
    for _ in range(times):
        with transaction(db):
            insert(db, pages)


def wal_pages(file):
    """The most that the WAL has held."""
    return file.with_name(f"{file.name}-wal").stat().st_size // PAGE_BYTES


def autocheckpoint(db):
    return db.execute("PRAGMA wal_autocheckpoint").fetchone()[0]


def on_checkpoint(db, callback):
    db.set_trace_callback(lambda sql: "wal_checkpoint" in sql and callback())


def test_which_versions_are_affected():
    affected = [(3, 40, 1), (3, 44, 5), (3, 45, 0), (3, 49, 9), (3, 50, 6), (3, 51, 2)]
    fixed = [(3, 44, 6), (3, 50, 7), (3, 51, 3), (3, 52, 0)]
    assert list(filter(has_wal_reset_bug, affected + fixed)) == affected


def test_pages_are_copied_only_while_the_write_lock_is_held(file, db):
    def observe():
        print(file=observer.stdin, flush=True)
        locks.append(observer.stdout.readline())

    locks, command = [], [sys.executable, "-c", OBSERVER, file]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True) as observer:
        on_checkpoint(db, observe)
        for checkpoints in range(3):
            with transaction(db):
                size = file.stat().st_size
                assert size >= checkpoints * AUTOCHECKPOINT_PAGES * PAGE_BYTES
                insert(db, AUTOCHECKPOINT_PAGES)
            assert file.stat().st_size == size  # the commit ran no checkpoint
        observe()
    assert locks == ["held\n", "held\n", "free\n"]


def test_there_is_no_checkpoint_if_a_writer_gets_in_first(file, db):
    def get_in(sql):
        if "locking_mode" in sql:  # the last statement before the lock is taken for a checkpoint
            other.execute("BEGIN IMMEDIATE")

    write(db, CHECKPOINT_PAGES)
    size = file.stat().st_size
    with closing(connect(file)) as other:
        db.execute("PRAGMA busy_timeout = 0")
        db.set_trace_callback(get_in)
        with pytest.raises(sqlite3.OperationalError, match="locked"):
            write(db, 1)
        assert file.stat().st_size == size


def test_the_wal_stays_short_while_processes_write(file):
    with closing(connect(file)) as db:
        db.execute("SELECT * FROM notes").fetchall()  # so that the WAL outlives the writers
        writers = [subprocess.Popen([sys.executable, "-c", WRITER, file]) for _ in range(3)]
        assert [writer.wait() for writer in writers] == [0, 0, 0]
        assert wal_pages(file) < 3 * CHECKPOINT_PAGES
        assert db.execute("SELECT count(*) FROM notes").fetchall() == [(300,)]
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_the_wal_stays_bounded_when_later_writes_are_outside_transactions(file, db):
    write(db, 1)
    for _ in range(20):
        insert(db, AUTOCHECKPOINT_PAGES // 10)
        db.commit()
    assert wal_pages(file) < 1.2 * AUTOCHECKPOINT_PAGES


def test_the_wal_of_an_attached_database_stays_short(file):
    with closing(connect(file.with_name("main.db"))) as db:
        db.execute('ATTACH ? AS "the ""other"', [str(file)])
        write(db, 100, times=25)
        assert wal_pages(file) < 1.2 * CHECKPOINT_PAGES


def test_the_wal_stays_short_in_exclusive_locking_mode(file, db):
    db.execute("PRAGMA locking_mode = EXCLUSIVE")
    write(db, 100, times=25)
    assert wal_pages(file) < 1.2 * CHECKPOINT_PAGES


def test_a_reader_is_not_waited_for_and_the_wal_is_reused_after_it(file, db):
    tries = []
    db.execute(f"PRAGMA busy_timeout = {2**30}")
    on_checkpoint(db, lambda: tries.append(None))
    with closing(connect(file)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM notes").fetchall()
        write(db, CHECKPOINT_PAGES)
        write(db, 0, times=10)
        assert len(tries) == 1
        write(db, 200)
    longest = wal_pages(file)
    write(db, 100, times=25)
    assert wal_pages(file) == longest


def test_a_connection_with_checkpoints_turned_off_runs_none(file, db):
    size = file.stat().st_size
    db.execute("PRAGMA wal_autocheckpoint = 0")
    write(db, CHECKPOINT_PAGES, times=2)
    assert (file.stat().st_size, autocheckpoint(db)) == (size, 0)


def test_the_setting_is_put_back_however_the_transaction_ends(file, db):
    db.executescript("PRAGMA wal_autocheckpoint = 77; PRAGMA busy_timeout = 0")
    kept = transaction(db)
    with pytest.raises(ZeroDivisionError), kept:
        insert(db, 1 / 0)
    assert autocheckpoint(db) == 77
    with ExitStack() as stack:
        stack.enter_context(kept)
        with pytest.raises(sqlite3.ProgrammingError):
            write(db, 1)
        assert autocheckpoint(db) == 0
    assert autocheckpoint(db) == 77
    with closing(connect(file)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(sqlite3.OperationalError), ExitStack() as stack:
            stack.enter_context(kept)
    assert autocheckpoint(db) == 77


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # of a connection that was only just made
def test_an_interrupt_at_any_call_leaves_no_lock_and_no_changed_setting(file, db, monkeypatch):
    def interrupt(frame, event, _):
        module = frame.f_globals["__name__"].removeprefix("yatta.db.")
        is_ours = module in ("_transaction", "_checkpoints", "_pragmas")
        if is_ours and event in ("call", "c_return") and next(calls) == target:
            raise TaskInterrupted

    monkeypatch.setattr("yatta.db._checkpoints.Wal.is_due", lambda *_: True)
    before = autocheckpoint(db)
    with closing(connect(file, busy_timeout_ms=0)) as other:
        for target in itertools.count():
            calls = itertools.count()
            with suppress(TaskInterrupted):
                sys.setprofile(interrupt)
                try:
                    write(db, 0)
                finally:
                    sys.setprofile(None)
                    # The exception is still alive here, with every frame that it passed through.
                    other.executescript("BEGIN IMMEDIATE; ROLLBACK")
                    db.executescript("BEGIN IMMEDIATE; COMMIT")
                    assert autocheckpoint(db) == before
                break
            assert next(calls) > target
    assert target > 15


def test_a_fixed_version_is_left_to_itself(file, monkeypatch):
    set_affected(monkeypatch, False)
    statements, size = [], file.stat().st_size
    with closing(connect(file)) as db:
        assert autocheckpoint(db) == 1000
        db.set_trace_callback(statements.append)
        write(db, CHECKPOINT_PAGES, times=2)
        assert file.stat().st_size > size
    assert not [sql for sql in statements if "checkpoint" in sql]
