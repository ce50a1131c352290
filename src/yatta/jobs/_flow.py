"""`@workflow`, and the `Flow` through which one takes its steps."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Coroutine, Hashable, Iterable, Sequence
from contextvars import ContextVar
from datetime import datetime
from functools import lru_cache
from math import ceil
from typing import Any, Concatenate, Generic, Literal, Never, ParamSpec, TypeVar, overload

from yatta import _checks as check
from yatta._task_context import current_task
from yatta._wire.annotations import Rebuild, parameters_of, result_rebuilder
from yatta._wire.handlers import as_batched
from yatta._wire.json_values import with_sorted_sets
from yatta._wire.specs import Entrypoint
from yatta.jobs._history import RunHistory
from yatta.jobs._options import Group, JobOptions, check_name
from yatta.jobs._policies import check_workflow_policy, stored_name
from yatta.jobs._replay import Replay, StepState
from yatta.jobs._rows import MILLISECOND
from yatta.runtime._control import Ref, find_ref

P = ParamSpec("P")
A = TypeVar("A")
R = TypeVar("R")
Async = Coroutine[Any, Any, R]

_current: ContextVar[Replay | None] = ContextVar("yatta.replay", default=None)


def workflow(function: Callable[Concatenate[Flow, P], R], /) -> Callable[P, R]:
    """Make a handler of a function whose first parameter is a `Flow`. Enqueue it with the others.

    It is run again from the top after each wait, so all effects, clocks and chance belong in steps.
    """
    if not inspect.isfunction(function) or as_batched(function):
        raise TypeError(f"@workflow decorates a plain function, and takes no options: {function!r}")
    name = function.__name__
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"{name} is a workflow, so write it with `def`. Its steps may be async.")
    if inspect.isgeneratorfunction(function):
        raise TypeError(f"{name} is a workflow, so it cannot yield. Return a list.")
    if not parameters_of(function):
        raise TypeError(f"{name} is a workflow, so its first parameter must be its flow.")
    vars(function)["_yatta_workflow"] = WorkflowRun
    check_workflow_policy(function)
    return function


class Step(Generic[R]):
    """A step that has been started."""

    def __init__(self, replay: Replay, state: StepState, rebuild: Rebuild | None) -> None:
        self._replay, self._record, self._rebuild = replay, state, rebuild

    def result(self) -> R:
        """Wait for it. Raises `JobFailedError` or `JobCancelledError` if it has no result."""
        self._replay.check_is_running()
        self._replay.join([self._record])
        return self._value()

    def _value(self) -> R:
        result: R = self._replay.result_of(self._record)
        result = self._rebuild(result) if self._rebuild else result
        return with_sorted_sets(result) if self._record.result_types else result


class Steps:
    """Takes steps with one set of options."""

    def __init__(self, run: WorkflowRun, options: JobOptions, name: str | None = None) -> None:
        self._run, self._replay, self._options, self._name = run, run.replay, options, name

    def options(
        self,
        *,
        name: str | None = None,
        delay_ms: float | None = None,
        run_at: datetime | None = None,
        priority: int | None = None,
        timeout_ms: float | None = None,
        max_attempts: int | None = None,
        backoff_ms: float | None = None,
        group: Group | None = None,
        expires_ms: float | None = None,
        **unknown: Never,
    ) -> Steps:
        """A view with the same `run`, `start` and `map`. A `name` is what the step is known by."""
        check.no_others("flow.options", {**unknown}, list(Steps.options.__kwdefaults__ or ()))
        if name is not None:
            check_name("name", name, "the step's name")
        options = self._options.overridden(
            delay_ms, run_at, priority, timeout_ms, max_attempts, backoff_ms,
            group=group, expires_ms=expires_ms,
        )  # fmt: skip
        return Steps(self._run, options, name or self._name)

    @overload
    def run(self, function: Ref, /, *args: Any, **kwargs: Any) -> Any: ...
    @overload
    def run(self, function: Callable[P, Async[R]], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    def run(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    def run(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run a handler as a job, and return its result."""
        step = self._start(function, args, kwargs, self._name)
        self._replay.join([step._record])
        return step._value()

    @overload
    def start(self, function: Ref, /, *args: Any, **kwargs: Any) -> Step[Any]: ...
    @overload
    def start(
        self, function: Callable[P, Async[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Step[R]: ...
    @overload
    def start(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Step[R]: ...
    def start(self, function: Any, /, *args: Any, **kwargs: Any) -> Step[Any]:
        """Have a handler run as a job while the workflow goes on."""
        return self._start(function, args, kwargs, self._name)

    @overload
    def map(
        self, function: Ref, items: Iterable[Any], /, *, return_exceptions: bool = False
    ) -> list[Any]: ...
    @overload
    def map(
        self,
        function: Callable[[A], Async[R]],
        items: Iterable[A],
        /,
        *,
        return_exceptions: Literal[False] = False,
    ) -> list[R]: ...
    @overload
    def map(
        self,
        function: Callable[[A], R],
        items: Iterable[A],
        /,
        *,
        return_exceptions: Literal[False] = False,
    ) -> list[R]: ...
    @overload
    def map(
        self, function: Callable[[A], Async[R]], items: Iterable[A], /, *, return_exceptions: bool
    ) -> list[R | Exception]: ...
    @overload
    def map(
        self, function: Callable[[A], R], items: Iterable[A], /, *, return_exceptions: bool
    ) -> list[R | Exception]: ...
    def map(
        self, function: Any, items: Iterable[Any], /, *, return_exceptions: bool = False
    ) -> list[Any]:
        """Run a job for each item. When all have ended, return their results in order."""
        self._replay.check_is_running()
        if self._name and type(items) in (set, frozenset):
            raise TypeError("Named steps are known by their places, and a set has none. Sort it.")
        steps = [
            self._start(function, [item], {}, self._name and f"{self._name}\t{place}")
            for place, item in enumerate(items)
        ]
        self._replay.join([each._record for each in steps])
        outcomes: list[Any] = []
        for step in steps:
            try:
                outcomes.append(step._value())
            except Exception as error:
                outcomes.append(error)
        first = next((each for each in outcomes if isinstance(each, Exception)), None)
        if first is not None and not return_exceptions:
            raise first
        return outcomes

    def _start(
        self, function: object, args: Sequence[object], kwargs: object, name: str | None
    ) -> Step[Any]:
        self._replay.check_is_running()
        ref, rebuild = self._run.look_up(function)
        return Step(
            self._replay, self._replay.start(ref, args, kwargs, self._options, name), rebuild
        )


class Flow(Steps):
    """What a workflow is given. While it waits in any of these, it is only a row."""

    def sleep(self, ms: float, /) -> None:
        self._replay.check_is_running()
        check.duration("The time to sleep", ms)
        self._replay.sleep(ceil(ms * MILLISECOND))

    def receive(self, name: str, /, timeout_ms: float = 0) -> Any:
        """The value of the next event of this name. A timeout of 0 is none."""
        self._replay.check_is_running()
        check_name("name", name, "the event's name")
        check.duration("timeout_ms", timeout_ms)
        if not (values := self._replay.receive(name, ceil(timeout_ms * MILLISECOND) or None)):
            raise TimeoutError(f"The event {name!r} did not come within {timeout_ms:g} ms.")
        return with_sorted_sets(values[0])


class WorkflowRun:
    """The worker's side: see `_wire.job_policy.Workflow`."""

    def __init__(self, history: tuple[Any, ...], entrypoints: tuple[Entrypoint, ...]) -> None:
        self.replay = Replay(RunHistory(*history))
        self.flow = Flow(self, self.replay.options)
        self._entrypoints = entrypoints
        self._handlers: dict[object, tuple[Ref, Rebuild | None]] = {}
        _current.set(self.replay)
        loggers = logging.root, *logging.root.manager.loggerDict.copy().values()
        handlers = (each for logger in loggers for each in getattr(logger, "handlers", ()))
        for handler in filter(None, (*handlers, logging.lastResort)):
            handler.addFilter(_is_new_record)

    def finish(self, error: BaseException | None) -> dict[str, Any] | None:
        parking = self.replay.finish(error)
        return None if parking is None else dict(zip(parking._fields, parking, strict=True))

    def look_up(self, function: object) -> tuple[Ref, Rebuild | None]:
        try:
            return self._handlers[function]
        except (KeyError, TypeError):
            pass
        if name := stored_name(function):
            return Ref(*name), None
        if not (callable(function) and isinstance(function, Hashable)):
            raise TypeError(f"A step must be a handler, or ref(graph_id, name), not {function!r}")
        ref = _find(function, self._entrypoints, current_task().graph_id)
        return self._handlers.setdefault(function, (ref, result_rebuilder(function)))


_find = lru_cache(maxsize=1024)(find_ref)


def _is_new_record(_: logging.LogRecord) -> bool:
    return not ((replay := _current.get()) and replay.is_repeating())
