"""Checks a job's options and arguments, for both the async and the blocking API."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from enum import Enum
from math import ceil
from typing import Any, Literal, get_args
from uuid import UUID

from yatta import _checks as check
from yatta._errors import PayloadError
from yatta._wire.job_policy import MAX_KEY_CHARS
from yatta._wire.json_values import arguments_to_json
from yatta.jobs._job import to_stored_time
from yatta.jobs._rows import DEFAULT_ATTEMPTS, DEFAULT_BACKOFF, MILLISECOND, NewJob
from yatta.runtime._control import Ref

OnDuplicate = Literal["follow", "replace", "skip"]
Group = str | int | UUID

MAX_NAME_CHARS = 250  # PostgreSQL bounds an index entry, and one of ours has two names


@dataclass(frozen=True, slots=True)
class JobOptions:
    template: NewJob = NewJob("", "")  # noqa: RUF009
    connection: object = None

    def overridden(
        self,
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
    ) -> JobOptions:
        changes: dict[str, Any] = {}
        if delay_ms is not None and run_at is not None:
            raise ValueError("Give delay_ms or run_at, not both")
        if delay_ms is not None:
            check.duration("delay_ms", delay_ms)
            changes |= {"delay": ceil(delay_ms * MILLISECOND), "run_at": None}
        if run_at is not None:
            changes |= {"delay": 0, "run_at": _stored_run_at(run_at)}
        if priority is not None:
            check.priority("priority", priority)
            changes["priority"] = int(priority)
        if max_attempts is not None:
            check.count("max_attempts", max_attempts, 1, 10**9)
            changes["max_attempts"] = int(max_attempts)
        for name, value in ("timeout_ms", timeout_ms), ("backoff_ms", backoff_ms):
            if value is not None:
                check.duration(name, value)
                changes[name] = ceil(value)
        if unique is not None:
            changes["unique_key"] = _digest(unique)
        if on_duplicate is not None:
            check.choice("on_duplicate", on_duplicate, get_args(OnDuplicate))
            changes["on_duplicate"] = on_duplicate
        if group is not None:
            changes["group_key"] = group_key(group)
        if expires_ms is not None:
            check.positive_duration("expires_ms", expires_ms)
            changes["expires_in"] = ceil(expires_ms * MILLISECOND)
        decided = DEFAULT_ATTEMPTS * (max_attempts is not None) | DEFAULT_BACKOFF * (
            backoff_ms is not None
        )
        template = self.template._replace(**changes, defaulted=self.template.defaulted & ~decided)
        return JobOptions(template, self.connection if connection is None else connection)

    def with_defaults(self, max_attempts: int | None, backoff_ms: float | None) -> JobOptions:
        """A handler's policy comes before these."""
        given = self.overridden(max_attempts=max_attempts, backoff_ms=backoff_ms)
        return replace(self, template=given.template._replace(defaulted=self.template.defaulted))

    def with_inherited(self, priority: int, group: str | None) -> JobOptions:
        return replace(self, template=self.template._replace(priority=priority, group_key=group))

    def new_job(
        self, ref: Ref, args: Sequence[Any], kwargs: object, context: str | None = None
    ) -> NewJob:
        try:
            arguments = arguments_to_json(args, kwargs)
        except ValueError as error:
            raise unstorable_arguments(ref, error) from None
        return self.template._replace(
            graph_id=ref.graph_id, handler=ref.handler, arguments=arguments, context=context
        )

    def new_jobs(self, ref: Ref, items: Iterable[object], context: str | None) -> Iterator[NewJob]:
        if self.template.unique_key is not None:
            raise ValueError("enqueue_many cannot take unique, since its jobs would share one key")
        return (self.new_job(ref, [item], {}, context) for item in items)


def unstorable_arguments(ref: Ref, why: Exception) -> PayloadError:
    return PayloadError(f"The arguments of {ref.graph_id}.{ref.handler} cannot be stored: {why}.")


def group_key(group: Group) -> str:
    if isinstance(group, bool) or not isinstance(group, Group):
        raise TypeError(f"group must be a string, a whole number or a UUID, not {group!r}")
    key = str(group.value if isinstance(group, Enum) else group)
    check.text("group", key, "a name", MAX_KEY_CHARS)
    return key


def check_name(name: str, value: str, meaning: str) -> None:
    check.text(name, value, meaning, MAX_NAME_CHARS)


def _stored_run_at(run_at: object) -> int:
    if not isinstance(run_at, datetime):
        raise TypeError(f"run_at must be a datetime, not {run_at!r}")
    if run_at.utcoffset() is None:
        raise ValueError(f"run_at must have a time zone, as datetime.now(UTC) has, not {run_at!r}")
    return to_stored_time(run_at)


def _digest(unique: object) -> str:
    """A digest fits in an index whatever the key's length, and has no NUL."""
    if not isinstance(unique, str):
        raise TypeError(f"unique must be a string, not {unique!r}")
    if not unique:
        raise ValueError("unique must not be empty")
    return hashlib.sha256(unique.encode(errors="surrogatepass")).hexdigest()
