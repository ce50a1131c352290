"""Waits for a job to end. In a handler, that can be interrupted, and notices a deadlock."""

from __future__ import annotations

import asyncio
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from math import inf
from time import monotonic
from typing import Any, TypeVar

from yatta import _checks as check
from yatta._errors import YattaError
from yatta._task_context import current_task, in_a_handler, note_job_wait, raise_if_interrupted
from yatta.db import DatabaseError
from yatta.jobs import _calls as calls
from yatta.jobs._job import result_of
from yatta.jobs._thread import DatabaseThread

T = TypeVar("T")
Pauses = Generator[float | None, None, None]

_DEADLOCK_S = 3.0
_CHECK_S = 0.25
_INTERRUPT_S = 0.05


async def await_job(thread: DatabaseThread, job_id: str, timeout_ms: float) -> Any:
    with closing(_pauses(thread, job_id, timeout_ms)) as pauses:
        pause_s = next(pauses)
        ended = thread.call(calls.wait(job_id))
        try:
            while pause_s is not None and not (await asyncio.wait([ended], timeout=pause_s))[0]:
                pause_s = next(pauses)
            return result_of(await ended)
        finally:
            ended.cancel()


def block_for_job(thread: DatabaseThread, job_id: str, timeout_ms: float) -> Any:
    with closing(_pauses(thread, job_id, timeout_ms)) as pauses:
        pause_s = next(pauses)
        ended = thread.submit(calls.wait(job_id))
        try:
            while not _is_done_within(ended, pause_s):
                pause_s = next(pauses)
            return result_of(ended.result())
        finally:
            ended.cancel()


def block_for(future: Future[T]) -> T:
    try:
        _is_done_within(future, None)
        return future.result()
    finally:
        future.cancel()


def _is_done_within(future: Future[Any], timeout_s: float | None) -> bool:
    until = inf if timeout_s is None else monotonic() + timeout_s
    while True:
        left_s = min(until - monotonic(), _INTERRUPT_S if in_a_handler() else inf)
        with suppress(TimeoutError):
            future.exception(None if left_s == inf else max(left_s, 0))
            return True
        raise_if_interrupted()
        if monotonic() >= until:
            return False


def _pauses(thread: DatabaseThread, job_id: str, timeout_ms: float) -> Pauses:
    """How long to wait next, or None for as long as it takes. It raises when the wait must end."""
    check.duration("timeout_ms", timeout_ms)
    began, until = monotonic(), monotonic() + (timeout_ms / 1000 or inf)
    if in_a_handler() and until > began + _DEADLOCK_S:
        yield _DEADLOCK_S
        note_job_wait(has_begun=True)
        try:
            yield from _pauses_until_deadlock(thread, job_id, until)
        finally:
            note_job_wait(has_begun=False)
    else:
        yield None if until == inf else until - began
    raise TimeoutError(f"Job {job_id} did not end within {timeout_ms:g} ms. It was not cancelled.")


def _pauses_until_deadlock(thread: DatabaseThread, job_id: str, until: float) -> Iterator[float]:
    own_id = current_task().job_id
    while True:
        answer, is_answered = thread.submit(calls.is_deadlocked(job_id, own_id)), False
        while not is_answered:
            if (left_s := until - monotonic()) <= 0:
                return
            yield min(left_s, _CHECK_S)
            is_answered = answer.done()
        with suppress(DatabaseError):  # the wait itself outlasts an outage
            if answer.result():
                raise YattaError(
                    f"Waiting for job {job_id} is a deadlock: every worker that could run it is "
                    "itself waiting for a job. Do not wait for jobs in a handler. Write the steps "
                    "as a @yatta.jobs.workflow, which holds no worker while it waits."
                )
