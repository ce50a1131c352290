"""Checks the options of a call, for both the async and the blocking API."""

from __future__ import annotations

import inspect
from collections.abc import Hashable
from dataclasses import replace

from yatta import _checks as check
from yatta._core.task import IN_SERIES
from yatta.runtime._api.chunks import ChunkSize
from yatta.runtime._submit.call import OnProgress, Options

_OPTIONS = ("timeout_ms", "retries", "key", "on_progress", "priority", "queue_timeout_ms")


def overridden(
    old: Options,
    timeout_ms: float | None,
    retries: int | None,
    key: Hashable | None,
    on_progress: OnProgress | None,
    priority: int | None,
    queue_timeout_ms: float | None,
    unknown: dict[str, object],
) -> Options:
    check.no_others("options", unknown, _OPTIONS)
    if priority is not None:
        check.priority(priority)
    if queue_timeout_ms is not None:
        check.duration("queue_timeout_ms", queue_timeout_ms)
    if timeout_ms is not None:
        check.duration("timeout_ms", timeout_ms)
    if retries is not None:
        check.count("retries", retries, 0)
    if on_progress is not None and (
        not callable(on_progress) or inspect.iscoroutinefunction(on_progress)
    ):
        raise TypeError(f"on_progress must be a plain function, not {on_progress!r}")
    return Options(
        old.timeout_ms if timeout_ms is None else timeout_ms,
        old.retries if retries is None else retries,
        old.slot if key is None else _slot_number(key),
        old.on_progress if on_progress is None else on_progress,
        old.priority if priority is None else priority,
        old.queue_timeout_ms if queue_timeout_ms is None else queue_timeout_ms,
    )


def for_map(options: Options, chunksize: ChunkSize) -> Options:
    if isinstance(chunksize, str):
        check.choice("chunksize", chunksize, ["auto"])
    else:
        check.count("chunksize", chunksize, 1)
    return replace(options, timing=IN_SERIES, is_chunk=chunksize != 1)


def _slot_number(key: Hashable) -> int:
    try:
        # An int is its own hash, so ids that share a factor would all reach the same few slots.
        # Hashing a tuple mixes the bits.
        return hash((key,)) >> 16
    except TypeError as error:
        raise TypeError(f"key must be hashable, as a dict's keys are: {error}") from None
