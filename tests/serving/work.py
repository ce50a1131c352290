"""The handlers of `serving.app`."""

import os
import sys

import release

import yatta
from support import jobs

MIGRATIONS = [
    "CREATE TABLE writes (id TEXT PRIMARY KEY)",
    "CREATE TABLE boots (once); INSERT INTO boots VALUES (1)",
]


def setup():
    global db
    if door := os.environ.get("HOLD_SETUP"):
        jobs.hold(door)
    db = yatta.db.connect("app.db", MIGRATIONS)


def teardown():
    db.close()
    sys.stderr.write("Worker torn down.\n")
    sys.stderr.flush()


def identify():
    return {"worker": os.getpid(), "worker_release": release.NAME}


def write(key):
    with yatta.db.transaction(db):
        db.execute("INSERT INTO writes VALUES (?)", (key,))
