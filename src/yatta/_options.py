"""Lets a dataclass be the one place where an option has its name, type, default and check."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import field, fields
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from yatta import _checks as check

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")


def option(default: T, rule: Callable[..., object], *limits: object) -> T:
    """A field whose value must pass `rule(name, value, *limits)`, unless both are None."""
    return field(default=default, metadata={"rule": (rule, limits)})


def check_options(options: Any) -> None:
    for each in fields(options):
        value = getattr(options, each.name)
        if each.metadata and not (value is None and each.default is None):
            rule, limits = each.metadata["rule"]
            rule(each.name, value, *limits)


def takes(kind: Callable[P, T]) -> Callable[[Callable[[T], R]], Callable[P, R]]:
    """Turn a function of one dataclass into a function of that dataclass's fields."""
    signature = inspect.signature(kind)

    def decorate(function: Callable[[T], R]) -> Callable[P, R]:
        @wraps(function)
        def with_options(*args: P.args, **kwargs: P.kwargs) -> R:
            unknown = {name: kwargs[name] for name in kwargs if name not in signature.parameters}
            check.no_others(function.__name__, unknown, list(signature.parameters))
            return function(kind(*args, **kwargs))

        returned = function.__annotations__["return"]
        vars(with_options)["__signature__"] = signature.replace(return_annotation=returned)
        return with_options

    return decorate
