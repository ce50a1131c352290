"""What the tests of jobs share."""

import asyncio
import inspect
import sqlite3
from collections import namedtuple
from contextlib import closing
from pathlib import Path

import yatta

WORK = yatta.define_subsystem("work", "jobs.handlers")
DECLARED = yatta.define_subsystem("declared", "jobs.declared")
ECHO = yatta.ref("work", "echo")
HOLD = yatta.ref("work", "hold")
Entry = namedtuple("Entry", "event job_id attempt pid")


def is_postgres(database):
    return database.startswith("postgresql://")


def connect(database):
    """A connection as an application would make it, which begins transactions by itself."""
    if is_postgres(database):
        import psycopg

        return closing(psycopg.connect(database))
    return closing(sqlite3.connect(database, timeout=30))


def sql(database, statement, autocommit=False):
    with connect(database) as db:
        if autocommit:
            db.autocommit = True
        cursor = db.execute(statement)
        rows = cursor.fetchall() if cursor.description else None
        db.commit()
        return rows


async def until(condition):
    """Wait for what another process does. The test's own timeout bounds this."""
    while True:
        answer = condition()
        if answer := await answer if inspect.isawaitable(answer) else answer:
            return answer
        await asyncio.sleep(0.01)


async def until_job(jobs, job, condition):
    async def check():
        return condition(latest := await jobs.get(job.id)) and latest

    return await until(check)


def errors(job):
    return [each.error and each.error.type_name for each in job.attempts]


class Ledger:
    def __init__(self, path):
        self.path = str(path)
        path.touch()

    def entries(self, event=None):
        lines = (line.split() for line in Path(self.path).read_text().split("\n")[:-1])
        entries = (Entry(what, job_id, int(n), int(pid)) for what, job_id, n, pid in lines)
        return [each for each in entries if event in (None, each.event)]

    def events(self):
        return [(each.event, each.attempt) for each in self.entries()]

    async def until(self, event, count=1):
        await until(lambda: len(self.entries(event)) >= count)
        return self.entries(event)[count - 1]

    def release(self, attempt=""):
        Path(f"{self.path}.go{attempt}").touch()
