"""A SQLite queue in a file that the application keeps locked, one transaction after another."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Event

from jobs.tools import ECHO
from yatta.db import connect, transaction
from yatta.jobs import JobQueue
from yatta.jobs._stores.sqlite import _LOCK_TIMEOUT_MS


def keep_writing(file, had_lock, stop):
    with closing(connect(file, busy_timeout_ms=60_000)) as db:
        while not stop.is_set():
            with transaction(db):
                had_lock.set()
                stop.wait(3 * _LOCK_TIMEOUT_MS / 1000)


def test_an_enqueue_gets_its_turn_among_transactions_that_outlast_its_tries(tmp_path):
    file = tmp_path / "jobs.db"
    jobs = JobQueue(file).blocking
    jobs.enqueue(ECHO, 0)
    stop, had_lock = Event(), [Event() for _ in range(3)]
    with ThreadPoolExecutor(len(had_lock)) as threads:
        try:
            for each in had_lock:
                threads.submit(keep_writing, file, each, stop)
            for each in had_lock:
                each.wait()
            assert jobs.enqueue(ECHO, 1).args == [1]
        finally:
            stop.set()
