"""What a handler says of its own jobs. A worker reads it from the function, and tells the host."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, Protocol

from yatta import _checks as check
from yatta._wire.specs import SCRIPT_MODULE

MAX_KEY_CHARS = 150  # of a limit's name or a group. PostgreSQL bounds an index entry


class Later(Exception):
    """Raised by a handler to have its job wait `delay_ms`, and run again with no attempt spent."""

    def __init__(self, delay_ms: float) -> None:
        check.duration("Later's delay_ms", delay_ms)
        super().__init__(delay_ms)
        self.delay_ms = delay_ms


@dataclass(frozen=True, slots=True)
class Limit:
    """Holds across every host, for all the handlers that name it."""

    name: str
    _: KW_ONLY
    running: int | None = None
    per_group: int | None = None
    rate: int | None = None
    per_ms: float | None = None
    ordered: bool = False

    def __post_init__(self) -> None:
        check.text("A limit's name", self.name, "a name", MAX_KEY_CHARS)
        for name in "running", "per_group", "rate":
            if (value := getattr(self, name)) is not None:
                check.count(name, value, 1, 10**9)
        check.flag("ordered", self.ordered)
        if (self.rate is None) != (self.per_ms is None):
            raise ValueError("Give rate and per_ms together, as in rate=600, per_ms=60_000")
        if self.per_ms is not None:
            check.positive_duration("per_ms", self.per_ms)
        if self.ordered and self.per_group not in (None, 1):
            raise ValueError("ordered=True runs one job at a time in each group. Drop per_group.")
        if not (self.running or self.per_group or self.rate or self.ordered):
            raise ValueError(f"Limit {self.name!r} needs running, per_group, rate or ordered")


class FunctionName(NamedTuple):
    """A handler whose subsystem only the host knows."""

    module: str
    name: str


class JobPolicy(NamedTuple):
    """None leaves an option to the queue."""

    max_attempts: int | None = None
    backoff_ms: int | None = None
    timeout_ms: int | None = None
    retry_on: frozenset[str] | None = None  # each class's `type_name`
    limit: Limit | None = None
    on_failure: tuple[str, str] | None = None  # a `FunctionName`, or a graph id and a handler
    is_workflow: bool = False


NO_POLICY = JobPolicy()


def policy_of(function: object) -> JobPolicy:
    """`functools.wraps` copies the attribute, so it holds beneath other decorators."""
    policy = getattr(function, "_yatta_job", None)
    policy = policy if isinstance(policy, JobPolicy) else NO_POLICY
    if workflow_of(function):
        return policy._replace(retry_on=frozenset(), is_workflow=True)
    return policy


class Workflow(Protocol):
    """One run of a workflow, in a worker."""

    @property
    def flow(self) -> object:
        """The function's first argument."""

    def finish(self, error: BaseException | None) -> dict[str, Any] | None:
        """What it waits for, or None if its result stands. It raises if it has failed."""


def workflow_of(function: object) -> Callable[..., Workflow] | None:
    """What makes a run, from all that the host sends besides the arguments."""
    return getattr(function, "__dict__", {}).get("_yatta_workflow")


def module_name(name: str) -> str:
    """As both the host and its workers call it."""
    return "__main__" if name == SCRIPT_MODULE else name


def function_name(function: object) -> FunctionName:
    module, name = (getattr(function, each, "") for each in ("__module__", "__name__"))
    return FunctionName(module_name(module), name)


def type_name(kind: type) -> str:
    return f"{module_name(kind.__module__)}.{kind.__qualname__}".removeprefix("builtins.")
