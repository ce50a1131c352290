"""Rebuilds enums, dataclasses and pydantic models from stored data, as annotations say.

The class always comes from the code, never from a row. No other annotation is checked.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import lru_cache, partial
from inspect import Parameter
from types import SimpleNamespace, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    TypeGuard,
    Union,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

from yatta._wire.handlers import Function, as_batched
from yatta._wire.json_values import BadArgumentsError, is_pydantic_model

Rebuild = Callable[[Any], Any]

_UNEVALUATED: dict[str, Any] = {}
if sys.version_info >= (3, 14):  # there, to read a signature evaluates all its annotations
    from annotationlib import Format

    _UNEVALUATED["annotation_format"] = Format.FORWARDREF


def rebuild_arguments(function: Function, args: list[Any], kwargs: dict[str, Any]) -> None:
    """In place. Arguments that the function does not take are left for the call to refuse."""
    if not (_is_python(function) and (rebuilders := _rebuilders(function))):
        return
    parameters = parameters_of(function)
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


def _is_python(function: object) -> TypeGuard[Function]:
    """Others have no annotations, and may have no signature or no hash."""
    return inspect.isroutine(function) and hasattr(inspect.unwrap(function), "__code__")


def _rebuilt(rebuild: Rebuild, value: object, subject: str) -> Any:
    try:
        return rebuild(value)
    except (TypeError, ValueError, NameError) as error:
        raise BadArgumentsError(f"{subject} does not fit its annotation: {error}") from None


@lru_cache(maxsize=1024)
def parameters_of(function: Function) -> list[Parameter]:
    return list(inspect.signature(function, **_UNEVALUATED).parameters.values())


@lru_cache(maxsize=1024)
def _rebuilders(function: Function) -> dict[str, Rebuild]:
    """By parameter, for those whose annotations need one."""
    hints = (each for each in _hints(function) if each[0] != "return")
    return {name: rebuild for name, hint in hints if (rebuild := _rebuilder(hint))}


@lru_cache(maxsize=1024)
def result_rebuilder(function: object) -> Rebuild | None:
    """What makes its result from the stored data, if that needs anything."""
    if not _is_python(function):
        return None
    hint = dict(_hints(function)).get("return")
    if as_batched(function) and get_args(hint):  # a list, whose items may be exceptions
        hint = get_args(hint)[0]
        if get_origin(hint) in (Union, UnionType):
            kinds = (
                k for k in get_args(hint) if not (isinstance(k, type) and issubclass(k, Exception))
            )
            hint = Union[tuple(kinds)]  # noqa: UP007
    rebuild = _rebuilder(hint)
    return rebuild and partial(_rebuilt, rebuild, subject=f"The result of {function.__name__}")


def _hints(function: Function) -> Iterator[tuple[str, Any]]:
    """One at a time, since a name that is imported only for a type checker spoils no other."""
    namespace = getattr(inspect.unwrap(function), "__globals__", {})
    annotations = {each.name: each.annotation for each in parameters_of(function)}
    annotations["return"] = inspect.signature(function, **_UNEVALUATED).return_annotation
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
        return partial(_convert, hint)
    return None


def _convert(hint: Any, value: Any) -> Any:
    """msgspec does it, except that it takes few unions, and no `Literal` of an enum's members."""
    import msgspec  # few workers need it

    try:
        return msgspec.convert(value, hint)
    except TypeError:
        origin, args = get_origin(hint), get_args(hint)
        if origin in (Union, UnionType):
            return _convert_to_any(args, value)
        if origin is Literal:
            return _convert_to_any([type(each) for each in args], value)
        if origin is Annotated:
            return _convert(args[0], value)
        if isinstance(hint, type) and is_dataclass(hint) and isinstance(value, dict):
            hints = get_type_hints(hint)
            names = [each.name for each in fields(hint) if each.init and each.name in value]
            return hint(**{name: _convert(hints[name], value[name]) for name in names})
        if isinstance(value, dict) and len(args) == 2 and issubclass(dict, origin):
            return {_convert(args[0], key): _convert(args[1], item) for key, item in value.items()}
        if isinstance(value, list | set | frozenset) and args:
            is_fixed = origin is tuple and args[-1] is not ...
            kinds = args if is_fixed else [args[0]] * len(value)
            items = [_convert(*each) for each in zip(kinds, value, strict=True)]
            return origin(items) if origin in (tuple, set, frozenset) else items
        raise


def _convert_to_any(hints: Sequence[Any], value: Any) -> Any:
    """The first that fits. A dataclass with just the value's fields is tried before any other."""
    keys = set(value) if isinstance(value, dict) else None
    exact = [h for h in hints if is_dataclass(h) and {each.name for each in fields(h)} == keys]
    problems = []
    for hint in (*exact, *hints):
        try:
            return _convert(hint, value)
        except (TypeError, ValueError) as error:
            problems.append(str(error))
    raise ValueError("; or ".join(dict.fromkeys(problems)))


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
