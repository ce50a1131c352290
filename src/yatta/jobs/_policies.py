"""`@job`, which gives a handler its policy; and how a host completes the policies that it hears."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from math import ceil
from typing import Any, Never, TypeVar, overload

from yatta import _checks as check
from yatta._wire.job_policy import (
    NO_POLICY,
    FunctionName,
    JobPolicy,
    Limit,
    function_name,
    type_name,
    workflow_of,
)
from yatta.jobs._options import JobOptions, check_name
from yatta.jobs._rows import Name
from yatta.runtime._control import HandlerCapacity, JobRunner, Ref

F = TypeVar("F", bound=Callable[..., Any])
Errors = type[BaseException] | tuple[type[BaseException], ...] | list[type[BaseException]]

_log = logging.getLogger("yatta")


@overload
def job(function: F, /) -> F: ...
@overload
def job(
    *,
    max_attempts: int | None = None,
    backoff_ms: float | None = None,
    timeout_ms: float | None = None,
    retry_on: Errors | None = None,
    limit: Limit | None = None,
    on_failure: object = None,
) -> Callable[[F], F]: ...
def job(
    function: Any = None,
    /,
    *,
    max_attempts: int | None = None,
    backoff_ms: float | None = None,
    timeout_ms: float | None = None,
    retry_on: Errors | None = None,
    limit: Limit | None = None,
    on_failure: object = None,
    **unknown: Never,
) -> Any:
    """Give a handler's jobs their options. The function stays as it is, and can still be called.

    The host that runs a job applies them, unless the same option was given to `enqueue`.
    """
    check.no_others("job", {**unknown}, list(job.__kwdefaults__ or ()))
    JobOptions().overridden(timeout_ms=timeout_ms, max_attempts=max_attempts, backoff_ms=backoff_ms)
    if not isinstance(limit, Limit | None):
        raise TypeError(f"limit must be a yatta.jobs.Limit, not {limit!r}")
    policy = JobPolicy(
        max_attempts,
        None if backoff_ms is None else ceil(backoff_ms),
        None if timeout_ms is None else ceil(timeout_ms),
        None if retry_on is None else _names_of_errors(retry_on),
        limit,
        None if on_failure is None else stored_name(on_failure) or _function_name(on_failure),
    )

    def decorate(function: F) -> F:
        if _is_django_task(function):
            raise TypeError("Write @job beneath Django's @task, not above it.")
        if not (callable(function) and hasattr(function, "__dict__")):
            raise TypeError(
                f"@job decorates a function, and names its options. It got {function!r}"
            )
        vars(function)["_yatta_job"] = policy
        check_workflow_policy(function)
        return function

    return decorate if function is None else decorate(function)


def _names_of_errors(errors: Any) -> frozenset[str]:
    kinds = errors if isinstance(errors, tuple | list) else [errors]
    if not all(isinstance(each, type) and issubclass(each, BaseException) for each in kinds):
        raise TypeError(
            f"retry_on must be a class of exception, or a tuple of them, not {errors!r}"
        )
    return frozenset(map(type_name, kinds))


def check_workflow_policy(function: Any) -> None:
    """Either decorator may be on top, so both ask."""
    policy = vars(function).get("_yatta_job", NO_POLICY)
    if workflow_of(function) and (policy.limit or policy.retry_on is not None):
        raise TypeError(
            f"{function.__name__} is a workflow, so it takes no limit or retry_on. "
            "Give those to its steps."
        )


def stored_name(handler: Any) -> Name | None:
    """Of a `ref` or a Django task, which need no looking up."""
    if _is_django_task(handler):
        return handler.queue_name, handler.module_path
    if isinstance(handler, Ref):
        check_name("graph_id", handler.graph_id, "a subsystem's name")
        check_name("handler", handler.handler, "a handler's name")
        return handler.graph_id, handler.handler
    return None


def _function_name(handler: object) -> FunctionName:
    if not (callable(handler) and (name := function_name(handler)).name.isidentifier()):
        raise TypeError(f"on_failure must be a handler, or ref(graph_id, name), not {handler!r}")
    return name


def _is_django_task(value: object) -> bool:
    return hasattr(value, "module_path") and hasattr(value, "queue_name")


class Policies:
    """Fills in the queue's defaults, and names the subsystem of each `on_failure`."""

    def __init__(
        self, runtime: JobRunner, max_attempts: int | None, backoff_ms: int | None
    ) -> None:
        self._runtime = runtime
        self._max_attempts, self._backoff_ms = max_attempts, backoff_ms
        self._completed: dict[JobPolicy, JobPolicy] = {}
        self._logged: set[str] = set()

    def check(self, capacities: Mapping[Ref, HandlerCapacity]) -> None:
        _, problems = self._apply(capacities)
        if problems:
            raise ValueError(problems[0])

    def applied(self, capacities: Mapping[Ref, HandlerCapacity]) -> dict[Name, HandlerCapacity]:
        """A handler whose policy is at fault is left out. It was registered after the check."""
        applied, problems = self._apply(capacities)
        for problem in sorted(set(problems) - self._logged):
            self._logged.add(problem)
            _log.error("%s This host will not run its jobs.", problem)
        return applied

    def _apply(
        self, capacities: Mapping[Ref, HandlerCapacity]
    ) -> tuple[dict[Name, HandlerCapacity], list[str]]:
        problems = []
        applied: dict[Name, HandlerCapacity] = {}
        limits: dict[str, tuple[Limit, Ref]] = {}
        for name, capacity in capacities.items():
            try:
                policy = self._complete(capacity.policy)
                if limit := policy.limit:
                    first, owner = limits.setdefault(limit.name, (limit, name))
                    if limit != first:
                        raise ValueError(f"has {limit}, but {'.'.join(owner)} has {first}")
            except ValueError as error:
                problems.append(f"The handler {'.'.join(name)} {error}.")
            else:
                is_same = policy == capacity.policy
                applied[name] = capacity if is_same else replace(capacity, policy=policy)
        return applied, problems

    def _complete(self, policy: JobPolicy) -> JobPolicy:
        if policy not in self._completed:
            on_failure, backoff_ms = policy.on_failure, policy.backoff_ms
            self._completed[policy] = policy._replace(
                max_attempts=policy.max_attempts or self._max_attempts,
                backoff_ms=self._backoff_ms if backoff_ms is None else backoff_ms,
                on_failure=self._find(on_failure)
                if type(on_failure) is FunctionName
                else on_failure,
            )
        return self._completed[policy]

    def _find(self, function: FunctionName) -> Name:
        found = [each[0] for each in self._runtime.entrypoints() if each[1] == function.module]
        if len(found) != 1 or function.name.startswith("_"):
            raise ValueError(
                f"has on_failure={'.'.join(function)}, which is not a handler of one subsystem. "
                "Make it one, or name it with ref(graph_id, name)"
            )
        return found[0], function.name
