"""Which functions of a module are its handlers, and which of those take batches."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

Function = Callable[..., Any]


class BatchOptions(NamedTuple):
    max_size: int
    linger_ms: float
    split_on_failure: bool


class BatchedHandler(NamedTuple):
    """What `yatta.batched` leaves on the function that it returns, as `_yatta_batched`."""

    for_one: Function  # that function itself
    for_batch: Function
    options: BatchOptions


def as_batched(function: object) -> BatchedHandler | None:
    # A decorator on top copies the attribute, but must see each call, and so prevents batching.
    found = getattr(function, "_yatta_batched", None)
    return found if isinstance(found, BatchedHandler) and found.for_one is function else None


def find_handlers(module: ModuleType, hooks: tuple[str | None, ...]) -> dict[str, Function]:
    """The public functions that the module itself defines, and whatever `__all__` names."""
    found = {
        name: value
        for name, value in vars(module).items()
        if not name.startswith("_")
        and name not in hooks
        and inspect.isroutine(value)
        and getattr(value, "__module__", None) == module.__name__
    }
    listed = {name: getattr(module, name) for name in getattr(module, "__all__", ())}
    return found | {name: value for name, value in listed.items() if callable(value)}
