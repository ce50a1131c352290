"""Rebuilds enums, dataclasses and pydantic models from stored data, as annotations say.

The class always comes from the code, never from a row. No other annotation is checked.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import lru_cache, partial
from inspect import Parameter
from types import SimpleNamespace
from typing import Any, get_args, get_origin, get_type_hints, is_typeddict

from yatta._wire.handlers import Function
from yatta._wire.json_values import BadArgumentsError, is_pydantic_model

Rebuild = Callable[[Any], Any]


def rebuild_arguments(function: Function, args: list[Any], kwargs: dict[str, Any]) -> None:
    """In place. Arguments that the function does not take are left for the call to refuse."""
    if not (inspect.isroutine(function) and (rebuilders := _rebuilders(function))):
        return
    parameters = _parameters(function)
    positional = [each.name for each in parameters if each.kind <= each.VAR_POSITIONAL]
    named = {each.name for each in parameters if each.kind != each.POSITIONAL_ONLY}
    rest = {each.kind: each.name for each in parameters}
    for place, value in enumerate(args):
        name = positional[place] if place < len(positional) else rest.get(Parameter.VAR_POSITIONAL)
        if name in rebuilders:
            args[place] = _rebuilt(rebuilders[name], value, f"The argument {name!r}")
    for key, value in kwargs.items():
        if (name := key if key in named else rest.get(Parameter.VAR_KEYWORD)) in rebuilders:
            kwargs[key] = _rebuilt(rebuilders[name], value, f"The argument {key!r}")


def _rebuilt(rebuild: Rebuild, value: object, subject: str) -> Any:
    try:
        return rebuild(value)
    except (TypeError, ValueError, NameError) as error:
        raise BadArgumentsError(f"{subject} does not fit its annotation: {error}") from None


@lru_cache(maxsize=1024)
def _parameters(function: Function) -> list[Parameter]:
    return list(inspect.signature(function).parameters.values())


@lru_cache(maxsize=1024)
def _rebuilders(function: Function) -> dict[str, Rebuild]:
    """By parameter, for those whose annotations need one."""
    inner = inspect.unwrap(function)
    hints = _hints(getattr(inner, "__annotations__", {}), getattr(inner, "__globals__", {}))
    return {name: rebuild for name, hint in hints if (rebuild := _rebuilder(hint))}


def _hints(annotations: dict[str, Any], namespace: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """One at a time, since a name that is imported only for a type checker spoils no other."""
    for name, annotation in annotations.items():
        with suppress(NameError, AttributeError, SyntaxError, TypeError):
            holder = SimpleNamespace(__annotations__={name: annotation})
            yield name, get_type_hints(holder, namespace, include_extras=True)[name]


def _rebuilder(hint: Any) -> Rebuild | None:
    classes = [each for each in _mentioned(hint, {}) if isinstance(each, type)]
    if any(is_pydantic_model(each) or "__pydantic_fields__" in vars(each) for each in classes):
        adapter = lru_cache(partial(sys.modules["pydantic"].TypeAdapter, hint))
        options = {"strict": False, "by_name": True, "by_alias": True}
        return lambda value: adapter().validate_python(value, **options)
    if any(is_dataclass(each) or issubclass(each, Enum) for each in classes):
        import msgspec  # few workers need it

        return partial(msgspec.convert, type=hint)
    return None


def _mentioned(hint: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """The annotation, and all those within it."""
    if id(hint) not in seen:
        seen[id(hint)] = hint
        yield hint
        within = [get_origin(hint), *get_args(hint)]
        within += (getattr(hint, name, None) for name in ("__supertype__", "__value__"))  # aliases
        if isinstance(hint, type) and (is_dataclass(hint) or is_typeddict(hint)):
            with suppress(NameError):
                within += get_type_hints(hint).values()
        for each in within:
            yield from _mentioned(type(each) if isinstance(each, Enum) else each, seen)
