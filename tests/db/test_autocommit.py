"""Transactions and jobs on the application's own connections, in each of `sqlite3`'s modes."""

import sqlite3
import sys
from contextlib import ExitStack, closing, suppress

import pytest

import yatta
from yatta.db import _transaction, transaction

needs_autocommit = pytest.mark.skipif(sys.version_info < (3, 12), reason="new in Python 3.12")
SEND = yatta.ref("mail", "send")


@pytest.fixture(params=[True, False], ids=["affected SQLite", "fixed SQLite"])
def connect(request, tmp_path, monkeypatch):
    monkeypatch.setattr(_transaction, "HAS_WAL_RESET_BUG", request.param)
    with ExitStack() as stack:

        def connect(**options):
            db = sqlite3.connect(tmp_path / "app.db", timeout=0, **options)
            return stack.enter_context(closing(db))

        connect().execute("CREATE TABLE notes (text)")
        yield connect


def count(db, table="notes"):
    return db.execute(f"SELECT count(*) FROM {table}").fetchall()[0][0]


@needs_autocommit
def test_it_commits_and_rolls_back(connect):
    db = connect(autocommit=True)
    with transaction(db):
        db.execute("INSERT INTO notes VALUES ('kept')")
        with pytest.raises(sqlite3.ProgrammingError, match="already"), transaction(db):
            pass
        assert count(connect()) == 0
    assert (count(connect()), db.autocommit, db.in_transaction) == (1, True, False)
    with suppress(KeyError), ExitStack() as stack:
        stack.enter_context(transaction(db)).executescript("INSERT INTO notes VALUES ('undone')")
        raise KeyError
    assert (count(db), db.autocommit, db.in_transaction) == (1, True, False)


def test_a_script_cannot_commit_half_of_a_transaction(tmp_path):
    with closing(yatta.db.connect(tmp_path / "app.db")) as db:
        db.executescript("CREATE TABLE notes (text)")
        with transaction(db):
            db.execute("INSERT INTO notes VALUES ('pending')")
            with pytest.raises(sqlite3.ProgrammingError, match="would commit"):
                db.executescript("SELECT 1")
            assert db.in_transaction


@needs_autocommit
def test_an_interrupt_just_after_begin_rolls_back(connect, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(_transaction._this_thread, "add", interrupt)
    db = connect(autocommit=True)
    with pytest.raises(KeyboardInterrupt), transaction(db):
        pass
    assert (db.autocommit, db.in_transaction) == (True, False)


@needs_autocommit
def test_no_python_runs_on_the_way_out(connect):
    db, calls = connect(autocommit=True), []
    with transaction(db):
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame))
    sys.setprofile(None)
    assert (calls, db.autocommit) == ([], True)


@needs_autocommit
def test_a_connection_that_is_always_in_a_transaction_is_refused(connect):
    db = connect(autocommit=False)
    db.execute("INSERT INTO notes VALUES ('pending')")
    with pytest.raises(sqlite3.ProgrammingError, match="autocommit=False"), transaction(db):
        pass
    assert (count(db), count(connect())) == (1, 0)


@needs_autocommit
@pytest.mark.parametrize("autocommit", [True, False])
def test_a_job_shares_the_fate_of_the_transaction(connect, tmp_path, autocommit):
    db = connect(autocommit=autocommit)
    jobs = yatta.jobs.JobQueue(tmp_path / "app.db").blocking.options(connection=db)
    with suppress(KeyError), transaction(db) if autocommit else db:
        jobs.enqueue(SEND)
        raise KeyError
    with transaction(db) if autocommit else db:
        jobs.enqueue(SEND)
    assert count(connect(), "yatta_jobs") == 1
    jobs.enqueue(SEND)
    assert count(connect(), "yatta_jobs") == 1 + autocommit


@pytest.mark.parametrize(
    "mode", [{"isolation_level": None}, pytest.param({"autocommit": True}, marks=needs_autocommit)]
)
def test_a_job_that_fails_to_commit_leaves_no_transaction_open(connect, tmp_path, mode):
    db = connect(**mode)
    jobs = yatta.jobs.JobQueue(tmp_path / "app.db").blocking.options(connection=db)
    jobs.enqueue(SEND)
    db.executescript("""
        PRAGMA foreign_keys = ON;
        CREATE TABLE audit (job REFERENCES yatta_jobs (id) DEFERRABLE INITIALLY DEFERRED);
        CREATE TRIGGER fail AFTER INSERT ON yatta_jobs BEGIN INSERT INTO audit VALUES (-1); END;
    """)
    with pytest.raises(sqlite3.IntegrityError):
        jobs.enqueue(SEND)
    assert (count(db, "yatta_jobs"), db.in_transaction) == (1, False)
