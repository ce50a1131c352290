"""Handlers that go wrong in the ways that an operator must be told of."""

import os
import threading
import time

import yatta
from support import jobs


def reconcile_accounts_with_the_bank(secret):
    return secret


def reconcile_accounts_with_the_ledger(secret):
    return {}[secret]


def reconcile_accounts_with_the_warehouse(secret):
    return secret


def deadlock(door):
    lock = threading.Lock()
    with lock, jobs._knock(door):
        lock.acquire()


def hold(door):
    return jobs.hold(door)


def hoard(secret):
    jobs.allocate_for_ever("itself")


def sleep(secret):
    time.sleep(600)


def crash(how):
    if how == "abort":
        os.abort()
    jobs.segfault()


def segfault(secret):
    jobs.segfault()


@yatta.batched(max_size=4, linger_ms=60_000)
def score(items):
    return items
