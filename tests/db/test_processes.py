"""Migrations when processes race, and when one is killed. YATTA_SOAK=1 gives the full sizes."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from support.server import SOAK

PRELUDE = """
import os, signal, sqlite3, sys, yatta.db

MIGRATIONS = [
    "CREATE TABLE runs (n); INSERT INTO runs VALUES (1)",
    "INSERT INTO runs VALUES (2); CREATE TABLE more (n); INSERT INTO runs VALUES (3)",
]

def fork(work):
    if pid := os.fork():
        return pid
    work()
    os._exit(0)

def outcome(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
"""

RACE = """
def boot():
    os.close(opener)
    os.read(gate, 1)
    with yatta.db.transaction(yatta.db.connect(f"{round}.db", MIGRATIONS)) as db:
        db.execute("INSERT INTO more VALUES (1)")

for round in range(int(sys.argv[1])):
    gate, opener = os.pipe()
    pids = [fork(boot) for _ in range(16)]
    os.close(opener)  # they all wake at once
    os.close(gate)
    assert [outcome(pid) for pid in pids] == [0] * 16
"""

# Dies just before its first statement, then its second, and so on until it gets to the end.
KILL = """
def boot_and_die():
    statements, connect = iter(range(round)), sqlite3.connect

    def trace(_):
        if next(statements, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)

    def traced(*args, **kwargs):
        db = connect(*args, **kwargs)
        db.set_trace_callback(trace)
        return db

    sqlite3.connect = traced
    yatta.db.connect(f"{round}.db", MIGRATIONS)

round = 0
while outcome(fork(boot_and_die)) == -signal.SIGKILL:
    yatta.db.connect(f"{round}.db", MIGRATIONS).close()
    round += 1
"""


def databases_after(program, folder, *arguments):
    subprocess.run([sys.executable, "-c", PRELUDE + program, *arguments], cwd=folder, check=True)
    for file in folder.glob("*.db"):
        with closing(sqlite3.connect(file)) as db:
            assert db.execute("SELECT * FROM runs").fetchall() == [(1,), (2,), (3,)]
            assert db.execute("SELECT version FROM yatta_migrations").fetchall() == [(1,), (2,)]
            yield db


@pytest.mark.timeout(900)
def test_soak_sixteen_processes_boot_together_on_a_fresh_database(tmp_path):
    rounds = 50 if SOAK else 3
    counts = [
        db.execute("SELECT count(*) FROM more").fetchone()
        for db in databases_after(RACE, tmp_path, str(rounds))
    ]
    assert counts == [(16,)] * rounds
    print(f"\n{rounds} rounds of 16 processes on a fresh database: none failed.")


def test_a_kill_before_any_statement_still_applies_each_migration_once(tmp_path):
    assert len(list(databases_after(KILL, tmp_path))) > 15
