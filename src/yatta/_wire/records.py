"""Carries log records to the host, whatever they hold, and reads the host's levels for workers."""

from __future__ import annotations

import logging
import pickle
from contextlib import suppress
from typing import Any

from yatta._wire.exceptions import clip
from yatta._wire.frames import SLACK_BYTES
from yatta._wire.specs import Levels

_PLAIN_TYPES = frozenset({int, float, bool, type(None)})
_STANDARD_FIELDS = frozenset(vars(logging.LogRecord("", 0, "", 0, "", None, None)))
_FORMATTER = logging.Formatter()
_LEVELS_CACHE_KEY: Any = object()


def pack(record: logging.LogRecord, task_fields: dict[str, Any]) -> bytes:
    """Pickle a record's fields, along with those in `task_fields`.

    If the result is too large, the fields that were passed as `extra=` are dropped.
    """
    fields = (
        task_fields | vars(record) | {"msg": record.getMessage(), "args": None, "exc_info": None}
    )
    if record.exc_info and not record.exc_text:
        fields["exc_text"] = _FORMATTER.formatException(record.exc_info)
    fields = {name: _portable(value) for name, value in fields.items()}
    body = pickle.dumps(fields)
    if len(body) > SLACK_BYTES:
        body = pickle.dumps(
            {name: fields[name] for name in fields.keys() & {*_STANDARD_FIELDS, *task_fields}}
        )
    return body


def unpack(body: bytes) -> logging.LogRecord:
    return logging.makeLogRecord(pickle.loads(body))


def host_levels() -> Levels:
    """The levels of this process's loggers. It returns the same object until a level changes.

    `logging` does not announce changes, but it empties each logger's cache on any. So the result
    is kept in the root logger's cache, and checking for a change costs one lookup.
    """
    cache = logging.root._cache  # type: ignore[attr-defined]
    levels: Levels | None = cache.get(_LEVELS_CACHE_KEY)
    if levels is None:
        # This is cached first and filled afterwards. If another thread changes a level meanwhile,
        # that drops it from the cache, so the change is not missed.
        by_name: dict[str, int] = {}
        levels = cache[_LEVELS_CACHE_KEY] = logging.root.manager.disable, by_name
        for name, logger in [("", logging.root), *logging.root.manager.loggerDict.items()]:
            if isinstance(logger, logging.Logger) and (logger.level or not name):
                by_name[name] = logger.level
    return levels


class _ValueOrRepr:
    """Wraps a value so that it unpickles as itself if it can, and as its repr if not."""

    def __init__(self, value: object) -> None:
        self._pickled, self._text = b"", f"<{type(value).__name__}>"
        with suppress(Exception):
            self._text = clip(repr(value))
            self._pickled = pickle.dumps(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_or, (self._pickled, self._text)


def _load_or(pickled: bytes, text: str) -> Any:
    with suppress(Exception):
        return pickle.loads(pickled)
    return text


def _portable(value: Any) -> Any:
    """A form of the value that is sure to pickle here and to load in the host."""
    if type(value) is str:
        return clip(value)
    return value if type(value) in _PLAIN_TYPES else _ValueOrRepr(value)
