"""The options of a call, for both the async and the blocking API."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Generic, Never, TypeVar

from yatta import _checks as check
from yatta._core.policy import IN_SERIES
from yatta.runtime._api.chunks import ChunkPacker, ChunkSize
from yatta.runtime._api.map_state import MapState
from yatta.runtime._lifecycle import Lifecycle
from yatta.runtime._submit.options import OnProgress, Options

V = TypeVar("V")


class WithOptions(ABC, Generic[V]):
    """A runtime, or a view of one. `V` is the class of its views."""

    def __init__(self, lifecycle: Lifecycle, options: Options) -> None:
        self._lifecycle = lifecycle
        self._options = options

    def options(
        self,
        *,
        timeout_ms: float | None = None,
        retries: int | None = None,
        key: Hashable | None = None,
        on_progress: OnProgress | None = None,
        priority: int | None = None,
        queue_timeout_ms: float | None = None,
        **unknown: Never,
    ) -> V:
        """A view with the same call methods. Calls with equal keys reach the same worker slot."""
        if unknown:
            check.no_others("options", {**unknown}, list(WithOptions.options.__kwdefaults__ or ()))
        if priority is not None:
            check.priority("priority", priority)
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
        old = self._options
        options = Options(
            old.timeout_ms if timeout_ms is None else timeout_ms,
            old.retries if retries is None else retries,
            old.slot if key is None else _slot_number(key),
            old.on_progress if on_progress is None else on_progress,
            old.priority if priority is None else priority,
            old.queue_timeout_ms if queue_timeout_ms is None else queue_timeout_ms,
        )
        return self._view(options)

    @abstractmethod
    def _view(self, options: Options) -> V: ...

    def _for_map(
        self, chunksize: ChunkSize, ordered: bool, return_exceptions: bool
    ) -> tuple[Options, MapState]:
        if isinstance(chunksize, str):
            check.choice("chunksize", chunksize, ["auto"])
        else:
            check.count("chunksize", chunksize, 1)
        max_bytes = self._lifecycle.settings.max_payload_bytes
        packer = None if chunksize == 1 else ChunkPacker(chunksize, max_bytes)
        options = self._options.replace(timing=IN_SERIES, is_chunk=packer is not None)
        return options, MapState(packer, ordered, return_exceptions)


def _slot_number(key: Hashable) -> int:
    try:
        # An int is its own hash, so ids that share a factor would all reach the same few slots.
        # Hashing a tuple mixes the bits.
        return hash((key,)) >> 16
    except TypeError as error:
        raise TypeError(f"key must be hashable, as a dict's keys are: {error}") from None
