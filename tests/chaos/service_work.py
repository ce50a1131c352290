"""The handlers of `service.py`. Each writes down that it began, for the test to check."""

import fcntl
import os
import time

import yatta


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


def job(key):
    with open("jobs.lock", "w") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, key)
        except OSError:
            os.write(ledger, b"overlapped %d\n" % key)
        time.sleep(0.005)
        os.write(ledger, b"finished %d\n" % key)
    return key
