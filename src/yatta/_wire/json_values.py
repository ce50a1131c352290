"""The JSON in which a job's values are stored.

A value is stored as plain data. Beside it, a tree of *types* says which parts were something else.
So SQL can read the data, and nothing in a user's value can be taken for a tag. A node of that tree
is a type's name; or the nodes of a container's items, by key; or a list of both.
"""

from __future__ import annotations

import json
import sys
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from json.encoder import encode_basestring_ascii as _quote
from math import isfinite
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from yatta._errors import PayloadError

MAX_BYTES = 1 << 20
MAX_DEPTH = 100

_STORED = (
    "None, bool, int, float, str, bytes, list, tuple, set, dict, UUID, datetime, date, time, "
    "timedelta, Decimal, enums, dataclasses and pydantic models"
)
_MAX_IDS, _MAX_ID_CHARS = 10, 1_000
_CORRUPTION = TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError

_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode
_decode = json.JSONDecoder().raw_decode
_encode_sorted = json.JSONEncoder(
    check_circular=False, separators=(",", ":"), sort_keys=True
).encode


class BadArgumentsError(PayloadError):
    """They are corrupt, or do not fit the handler. No other attempt at the job would do better."""


def to_json(
    value: object, name: str, max_bytes: int = MAX_BYTES, *, is_exact: bool = False
) -> tuple[str, str | None]:
    """Its data, and its types if it needs any. A `ValueError` says what cannot be stored.

    With `is_exact`, what only an annotation could rebuild is refused too.
    """
    data, types = _flatten(value, name, max_bytes, is_exact)
    # A lone surrogate is not UTF-8, and this makes a JSON escape of it.
    encoded = _encode(data).encode(errors="backslashreplace")
    if len(encoded) > max_bytes:
        raise _too_large(max_bytes)
    return encoded.decode(), types and json.dumps(types, separators=(",", ":"))


def from_json(data: str, types: str | None) -> Any:
    """Raises `ValueError` if either is corrupt."""
    try:
        value, end = _decode(data)
        if end == len(data):
            return _restore(value, json.loads(types)) if types else value
    except _CORRUPTION:
        pass
    raise ValueError("It is corrupt.")


def arguments_to_json(args: Sequence[Any], kwargs: object) -> str:
    if text := _ids_to_json(args, kwargs):
        return text
    data, types = to_json([args, kwargs], "")
    return f"{data[:-1]},{types}]" if types else data


def fingerprint(args: Sequence[Any], kwargs: object) -> str:
    """The data of some arguments, as text that does not depend on the order of any keys."""
    text = _ids_to_json(args, kwargs)
    return text or _encode_sorted(_flatten([args, kwargs], "", MAX_BYTES, False)[0])


def _ids_to_json(args: Sequence[Any], kwargs: object) -> str | None:
    """Most jobs take only a few ids, and this is many times quicker than the general way."""
    if kwargs or len(args) > _MAX_IDS:
        return None
    texts = []
    for each in args:
        if type(each) is int:
            texts.append(str(each))
        elif type(each) is str and len(each) <= _MAX_ID_CHARS and each.isascii():
            texts.append(_quote(each))
        else:
            return None
    return f"[[{','.join(texts)}],{{}}]"


def with_sorted_sets(value: Any) -> Any:
    """For a workflow, whose runs must agree. A plain set's order differs between processes."""
    kind = type(value)
    if kind is list:
        return list(map(with_sorted_sets, value))
    if kind is dict:
        return {key: with_sorted_sets(item) for key, item in value.items()}
    return (
        SortedSet(value) if kind is set else SortedFrozenSet(value) if kind is frozenset else value
    )


class SortedSet(set[Any]):
    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=repr))


class SortedFrozenSet(frozenset[Any]):
    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=repr))


def arguments_from_json(text: str) -> tuple[list[Any], dict[str, Any]] | None:
    """The positional and the keyword arguments, or None if the text is corrupt."""
    try:
        args, kwargs, *types = json.loads(text)
        if types:
            args, kwargs = _restore([args, kwargs], *types)
    except _CORRUPTION:
        return None
    return (args, kwargs) if type(args) is list and type(kwargs) is dict else None


def _flatten(value: object, name: str, max_bytes: int, is_exact: bool) -> tuple[Any, Any]:
    """A value with no name is a call's arguments."""
    try:
        return _Flattener(max_bytes, is_exact).flatten(value, MAX_DEPTH)
    except _RefusedError as refusal:
        if not name:
            name = "args" if refusal.path.pop() == "[0]" else "kwargs"
        place = "".join(reversed(refusal.path))
        raise ValueError(f"{name}{place[:200]} {refusal}") from None


def _too_large(max_bytes: int) -> ValueError:
    return ValueError(f"it takes more than {max_bytes} bytes as JSON")


class _RefusedError(Exception):
    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.path: list[str] = []  # innermost first


class _Flattener:
    """It counts the least that each part can take, and so stops early in a huge value."""

    def __init__(self, max_bytes: int, is_exact: bool) -> None:
        self._max_bytes = self._room = max_bytes
        self._is_exact = is_exact
        self._models = 0  # how many pydantic models it is inside

    def flatten(self, value: Any, depth: int) -> tuple[Any, Any]:
        kind = type(value)
        self._room -= len(value) + 2 if kind is str or kind is bytes else 1
        if self._room < 0:
            raise _too_large(self._max_bytes)
        if kind is str or kind is int or kind is bool or value is None:
            return value, None
        if kind is float:
            if not isfinite(value):
                raise _RefusedError(f"is {value}, which JSON does not have")
            return value, None
        if not depth:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep, or contains itself")
        if isinstance(value, list | tuple) and not isinstance(value, Enum):
            items, types = self._items(enumerate(value), depth)
            return list(items.values()), types
        if isinstance(value, dict):
            return self._dict(value, depth)
        if isinstance(value, set | frozenset):
            return self._set(value, depth)
        if isinstance(value, UUID):  # asyncpg has a subclass
            return str(value), "UUID"
        if kind in _SCALARS:
            return _SCALARS[kind][0](value), kind.__name__
        return self._object(value, depth)

    def _items(
        self, items: Iterable[tuple[Any, Any]], depth: int, step: str = "[{!r}]"
    ) -> tuple[dict[Any, Any], Any]:
        data, types = {}, {}
        for key, item in items:
            try:
                data[key], node = (self._field if self._models else self.flatten)(item, depth - 1)
            except _RefusedError as refusal:
                refusal.path.append(step.format(key))
                raise
            if node:
                types[key] = node
        return data, types or None

    def _dict(self, value: dict[Any, Any], depth: int) -> tuple[Any, Any]:
        kinds = set(map(type, value))
        if not self._is_exact and any(issubclass(kind, Enum) for kind in kinds):
            value = {k.value if isinstance(k, Enum) else k: v for k, v in value.items()}
            kinds = set(map(type, value))
        if kinds <= {str}:
            self._room -= sum(map(len, value))
            return self._items(value.items(), depth)
        if kinds != {int}:
            found = " and ".join(sorted(kind.__name__ for kind in kinds))
            raise _RefusedError(f"is a dict with keys of type {found}. Use all str, or all int")
        data, types = self._items(value.items(), depth)
        return data, ["int keys", types]

    def _set(self, value: Any, depth: int) -> tuple[Any, Any]:
        """Sorted, so that equal sets are stored alike."""
        data, types = self._items(enumerate(value), depth, "")
        if any(isinstance(each, list | dict) for each in data.values()):
            raise _RefusedError("is a set of tuples, sets or objects. Use a list")
        order = sorted(data, key=lambda key: _encode(data[key]))
        types = types and {place: types[key] for place, key in enumerate(order) if key in types}
        return [data[key] for key in order], [
            "set" if isinstance(value, set) else "frozenset",
            types,
        ]

    def _field(self, value: Any, depth: int) -> tuple[Any, Any]:
        """Of a model. What is not stored as it is, such as a URL, pydantic writes as JSON."""
        if hasattr(value, "get_secret_value"):  # it would write asterisks
            raise _RefusedError(
                "is a secret, and a queue stores plain text. Pass its name or its id"
            )
        try:
            return self.flatten(value, depth)
        except _RefusedError as refusal:
            if not refusal.path:
                with suppress(ValueError):
                    return self.flatten(
                        sys.modules["pydantic_core"].to_jsonable_python(value), depth
                    )
            raise

    def _object(self, value: Any, depth: int) -> tuple[Any, Any]:
        if not self._is_exact:
            if isinstance(value, Enum):
                return self.flatten(value.value, depth - 1)
            if is_dataclass(value) and not isinstance(value, type):
                items = ((each.name, getattr(value, each.name)) for each in fields(value))
                return self._items(items, depth, ".{}")
            if is_pydantic_model(type(value)):
                self._models += 1
                flat = self._field(value.model_dump(round_trip=True, by_alias=False), depth - 1)
                self._models -= 1
                return flat
        raise _RefusedError(f"is of type {type(value).__name__}. These are stored: {_STORED}")


def is_pydantic_model(kind: type) -> bool:
    pydantic = sys.modules.get("pydantic")
    return pydantic is not None and issubclass(kind, pydantic.BaseModel)


def _restore(data: Any, node: Any) -> Any:
    if not node:
        return data
    if type(node) is str:
        return _PARSERS[node](data)
    name, children = node if type(node) is list else (None, node)
    for key, child in (children or {}).items():
        place = int(key) if type(data) is list else key
        data[place] = _restore(data[place], child)
    return data if name is None else _PARSERS[name](data)


def _format_moment(moment: datetime | time) -> str:
    """A named zone follows in brackets, as in RFC 9557. Any other is kept as its offset."""
    key = moment.tzinfo.key if isinstance(moment.tzinfo, ZoneInfo) else None
    return moment.isoformat() + (f"[{key}]" if key else "")


def _parse_moment(kind: type[datetime | time], text: str) -> datetime | time:
    text, _, key = text.removesuffix("]").partition("[")
    moment = kind.fromisoformat(text)
    for fold in (0, 1) if key else ():
        zoned = moment.replace(tzinfo=ZoneInfo(key), fold=fold)
        if zoned.utcoffset() == moment.utcoffset():
            return zoned
    return moment


_SCALARS: dict[type, tuple[Callable[[Any], object], Callable[[Any], object]]] = {
    UUID: (str, UUID),
    Decimal: (str, Decimal),
    bytes: (lambda value: b64encode(value).decode(), b64decode),
    date: (date.isoformat, date.fromisoformat),
    datetime: (_format_moment, lambda text: _parse_moment(datetime, text)),
    time: (_format_moment, lambda text: _parse_moment(time, text)),
    timedelta: (
        lambda value: value // timedelta.resolution,
        lambda count: timedelta(microseconds=count),
    ),
}
_PARSERS: dict[str, Callable[[Any], object]] = {
    **{kind.__name__: parse for kind, (_, parse) in _SCALARS.items()},
    "set": set,
    "frozenset": frozenset,
    "int keys": lambda data: {int(key): item for key, item in data.items()},
}
