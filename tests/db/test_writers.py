"""Writers that wait for each other, in threads, in processes and on one event loop."""

import asyncio
import os
import signal
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest

from yatta import TaskInterrupted
from yatta.db import connect, transaction
from yatta.db._locks import _Ticket

# Says when it is waiting, which is when it first looks for an interrupt.
WRITER = """
import sys, yatta.db

def announce():
    print(flush=True)
    yatta.db._locks.raise_if_interrupted = lambda: None

yatta.db._locks._Ticket._PERIOD_S = float(sys.argv[3])
db = yatta.db.connect(sys.argv[1], busy_timeout_ms=60_000)
yatta.db._locks.raise_if_interrupted = announce
with yatta.db.transaction(db):
    db.execute("INSERT INTO notes VALUES (?)", [int(sys.argv[2])])
"""


@pytest.fixture
def file(tmp_path):
    return tmp_path / "app.db"


@pytest.fixture
def db(file):
    with closing(connect(file, ["CREATE TABLE notes (n)"])) as db:
        yield db


def write(file, n, busy_timeout_ms=60_000):
    with closing(connect(file, busy_timeout_ms=busy_timeout_ms)) as db, transaction(db):
        db.execute("INSERT INTO notes VALUES (?)", [n])


def notes(db):
    return [n for (n,) in db.execute("SELECT n FROM notes")]


@contextmanager
def waiting_process(file, n):
    command = [sys.executable, "-c", WRITER, file, str(n), str(_Ticket._PERIOD_S)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


def test_threads_write_in_the_order_in_which_they_arrived(file, db, monkeypatch):
    waiting, arrived = set(), threading.Semaphore(0)

    def announce():
        if threading.get_ident() not in waiting:
            waiting.add(threading.get_ident())
            arrived.release()

    monkeypatch.setattr("yatta.db._locks.raise_if_interrupted", announce)
    with ThreadPoolExecutor(5) as threads:
        with transaction(db):
            for n in range(5):
                threads.submit(write, file, n)
                arrived.acquire()
        with transaction(db):
            assert notes(db) == [0, 1, 2, 3, 4]


def test_processes_write_in_the_order_in_which_they_arrived(file, db, monkeypatch):
    # With this, no ticket expires because its process was kept off a busy machine's cores.
    monkeypatch.setattr(_Ticket, "_PERIOD_S", 1e9)
    with ExitStack() as processes:
        with transaction(db):
            for n in range(3):
                processes.enter_context(waiting_process(file, n))
        with transaction(db):
            assert notes(db) == [0, 1, 2]


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
def test_a_waiter_that_is_suspended_or_killed_does_not_keep_its_place(file, db, number):
    with ExitStack() as processes:
        with transaction(db):
            process = processes.enter_context(waiting_process(file, 0))
            process.send_signal(number)
            os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        write(file, 1, busy_timeout_ms=2**30)
        assert notes(db) == [1]


def test_a_wait_ends_at_an_interrupt_or_a_timeout_and_leaves_the_queue(file, db, monkeypatch):
    def interrupt():
        raise TaskInterrupted

    with ThreadPoolExecutor(1) as thread, transaction(db):
        error = thread.submit(write, file, 0, busy_timeout_ms=10).exception()
        assert (str(error), error.sqlite_errorname) == ("database is locked", "SQLITE_BUSY")
        monkeypatch.setattr("yatta.db._locks.raise_if_interrupted", interrupt)
        assert isinstance(thread.submit(write, file, 0).exception(), TaskInterrupted)
    write(file, 1)
    assert notes(db) == [1]


async def test_a_coroutine_does_not_block_the_loop_on_a_lock_that_the_loop_holds(file, db):
    async def other():
        write(file, 0, busy_timeout_ms=2**30)

    with transaction(db), pytest.raises(sqlite3.OperationalError, match=r"locked.*same thread"):
        await asyncio.create_task(other())
    await other()
    assert notes(db) == [0]


def test_a_transaction_keeps_the_connections_settings(db):
    db.text_factory = bytearray
    db.row_factory = lambda _, row: {"row": row}
    with transaction(db):
        assert db.execute("PRAGMA busy_timeout").fetchone() == {"row": (5000,)}
    assert db.text_factory is bytearray
