"""The handlers of `service.py`. Each writes down that it began, for the test to check."""

import fcntl
import os
import time

import yatta

TENANTS = 5


def open_ledger():
    global ledger
    ledger = os.open("ledger.txt", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def call(key, seconds):
    os.write(ledger, b"began %d\n" % key)
    time.sleep(seconds)
    return key


@yatta.batched(max_size=16)
def batch(keys):
    os.write(ledger, b"".join(b"began %d\n" % key for key in keys))
    time.sleep(0.002)
    return keys


@yatta.jobs.job(limit=yatta.jobs.Limit("tenants", running=3, per_group=1))
def limited(key):
    with open("tenants.lock", "w") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, key % TENANTS)
        except OSError:
            os.write(ledger, b"overlapped %d\n" % key)
        return job(key)


def same(value):
    return value


@yatta.jobs.workflow
def flow(flow, key):
    steps = flow.options(max_attempts=100, backoff_ms=10)
    parts = steps.map(same, [key, -key, key])
    flow.sleep(20)
    return steps.run(limited, sum(parts))


def job(key):
    with open("jobs.lock", "w") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, key)
        except OSError:
            os.write(ledger, b"overlapped %d\n" % key)
        time.sleep(0.005)
        os.write(ledger, b"finished %d\n" % key)
    return key
