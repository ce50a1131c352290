"""What a queue, its blocking form and their views have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Generic, Never, TypeVar

from yatta import _checks as check
from yatta.jobs._control import QueueControl
from yatta.jobs._options import Group, JobOptions, OnDuplicate
from yatta.jobs._rows import NewJob

V = TypeVar("V")


class WithJobOptions(ABC, Generic[V]):
    """`V` is the class of its views."""

    def __init__(self, shared: QueueControl, options: JobOptions) -> None:
        self._shared = shared
        self._job_options = options

    def options(
        self,
        *,
        delay_ms: float | None = None,
        run_at: datetime | None = None,
        priority: int | None = None,
        timeout_ms: float | None = None,
        max_attempts: int | None = None,
        backoff_ms: float | None = None,
        unique: str | None = None,
        on_duplicate: OnDuplicate | None = None,
        connection: object = None,
        group: Group | None = None,
        expires_ms: float | None = None,
        **unknown: Never,
    ) -> V:
        """A view with the same `enqueue` and `enqueue_many`."""
        allowed = list(WithJobOptions.options.__kwdefaults__ or ())
        check.no_others("options", {**unknown}, allowed)
        options = self._job_options.overridden(
            delay_ms, run_at, priority, timeout_ms, max_attempts, backoff_ms, unique, on_duplicate,
            self._shared.checked(connection), group, expires_ms,
        )  # fmt: skip
        return self._view(options)

    def _new_job(self, function: object, args: Sequence[object], kwargs: object) -> NewJob:
        shared = self._shared
        return self._job_options.new_job(shared.ref_of(function), args, kwargs, shared.context())

    def _new_jobs(self, function: object, items: Iterable[object]) -> Iterator[NewJob]:
        shared = self._shared
        return self._job_options.new_jobs(shared.ref_of(function), items, shared.context())

    @abstractmethod
    def _view(self, options: JobOptions) -> V: ...
