"""`yatta.batched`, and what a batched handler may return."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, Protocol, TypeVar, overload

from yatta import _checks as check
from yatta._wire.handlers import BatchedHandler, BatchOptions, Function

T = TypeVar("T")
R = TypeVar("R")


class BatchDecorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[[list[T]], Coroutine[Any, Any, Iterable[R | Exception]]], /
    ) -> Callable[[T], Coroutine[Any, Any, R]]: ...
    @overload
    def __call__(
        self, function: Callable[[list[T]], Iterable[R | Exception]], /
    ) -> Callable[[T], R]: ...


def batched(
    *, max_size: int = 32, linger_ms: float = 0, split_on_failure: bool = False
) -> BatchDecorator:
    """Turn a function of a list into a handler of one item, whose waiting calls run together.

    The function returns one result for each item, in order. An exception in place of a result
    fails that call alone. With `split_on_failure`, the calls of a batch that raised or crashed run
    again in smaller batches, so the function must be safe to repeat.
    """
    check.count("max_size", max_size, 1)
    check.duration("linger_ms", linger_ms)
    check.flag("split_on_failure", split_on_failure)

    def decorate(function: Function, /) -> Function:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(f"{function.__name__} is a generator, and so cannot be batched")
        name = getattr(function, "__name__", type(function).__name__)

        def call(item: object, /) -> object:
            return _only(results_of(name, function([item]), 1))

        async def call_async(item: object, /) -> object:
            return _only(results_of(name, await function([item]), 1))

        for_one = call_async if inspect.iscoroutinefunction(function) else call
        functools.update_wrapper(for_one, function)
        options = BatchOptions(max_size, linger_ms, split_on_failure)
        vars(for_one)["_yatta_batched"] = BatchedHandler(for_one, function, options)
        return for_one

    return decorate


def results_of(handler: str, returned: Any, count: int) -> list[Any]:
    """One result for each item. Raises if that is not what the handler returned."""
    is_array = hasattr(type(returned), "__array__") and getattr(returned, "ndim", 0) > 0
    # A data frame is not taken for an array, since it iterates over the names of its columns.
    if not (isinstance(returned, list | tuple) or (is_array and not hasattr(returned, "columns"))):
        raise TypeError(
            f"{handler} is batched, so it must return a list, a tuple or an array with one result "
            f"for each item, not {type(returned).__name__}"
        )
    if len(returned) != count:
        raise ValueError(
            f"{handler} is batched, so it must return one result for each item. "
            f"It was given {count} and returned {len(returned)}."
        )
    return list(returned)


def _only(results: list[object]) -> object:
    if isinstance(results[0], BaseException):
        raise results[0]
    return results[0]
