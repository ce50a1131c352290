"""Carries a log record to the host, whatever it holds."""

from __future__ import annotations

import logging
import pickle
from contextlib import suppress
from typing import Any

from yatta._wire.exceptions import clip
from yatta._wire.frames import SLACK_BYTES
from yatta._wire.specs import Levels

_PLAIN = frozenset({int, float, bool, type(None)})
_STANDARD = frozenset(vars(logging.LogRecord("", 0, "", 0, "", None, None)))
_FORMATTER = logging.Formatter()
_SNAPSHOT: Any = object()


def pack(record: logging.LogRecord, more: dict[str, Any]) -> bytes:
    fields = more | vars(record) | {"msg": record.getMessage(), "args": None, "exc_info": None}
    if record.exc_info and not record.exc_text:
        fields["exc_text"] = _FORMATTER.formatException(record.exc_info)
    fields = {name: _portable(value) for name, value in fields.items()}
    body = pickle.dumps(fields)
    if len(body) > SLACK_BYTES:
        body = pickle.dumps({name: fields[name] for name in fields.keys() & {*_STANDARD, *more}})
    return body


def unpack(body: bytes) -> logging.LogRecord:
    return logging.makeLogRecord(pickle.loads(body))


def host_levels() -> Levels:
    """The same object for as long as no level changes, at the cost of one lookup.

    `logging` announces no change, but empties each logger's cache upon any. So this lives there.
    """
    cache = logging.root._cache  # type: ignore[attr-defined]
    levels: Levels | None = cache.get(_SNAPSHOT)
    if levels is None:
        by_name: dict[str, int] = {}  # filled last, so that a change meanwhile is not missed
        levels = cache[_SNAPSHOT] = logging.root.manager.disable, by_name
        for name, logger in [("", logging.root), *logging.root.manager.loggerDict.items()]:
            if isinstance(logger, logging.Logger) and (logger.level or not name):
                by_name[name] = logger.level
    return levels


class _Attempt:
    """Unpickles as its value if it can, and as the value's repr if not."""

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
    if type(value) is str:
        return clip(value)
    return value if type(value) in _PLAIN else _Attempt(value)
