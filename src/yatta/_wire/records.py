"""Carries log records to the host, whatever they hold, and reads the host's levels for workers."""

from __future__ import annotations

import logging
import pickle
import sys
from contextlib import suppress
from types import TracebackType
from typing import Any

from yatta._wire import exceptions, pickling
from yatta._wire.exceptions import clip
from yatta._wire.frames import SLACK_BYTES
from yatta._wire.specs import Levels
from yatta._wire.values import SCALARS

_STANDARD_FIELDS = frozenset(vars(logging.LogRecord("", 0, "", 0, "", None, None)))
_STRUCTLOG_FIELDS = frozenset({"_logger", "_name"})  # by these, its formatter knows its records
_MAX_PART_BYTES = SLACK_BYTES // 8  # for an exception's pickles, and for one value in a message
_MAX_MESSAGE_DEPTH = 16
_FORMATTER = logging.Formatter()
_LEVELS_CACHE_KEY: Any = object()


def pack(record: logging.LogRecord, task_fields: dict[str, Any]) -> bytes:
    """Pickle a record's fields, along with those in `task_fields`.

    If the result is too large, the fields that were passed as `extra=` are dropped. If it still is,
    the message and the exception go only as text.
    """
    structured = isinstance(record.msg, dict) and not record.args
    message = None if structured else record.getMessage()
    fields: dict[str, Any] = task_fields | vars(record)
    fields.update(msg=message, args=None, exc_info=None)
    if record.exc_info and not record.exc_text:
        fields["exc_text"] = _FORMATTER.formatException(record.exc_info)
    fields = {name: _portable(value) for name, value in fields.items()}
    exc_info = fields["exc_info"] = _portable_exc_info(record.exc_info)
    being_handled = None
    if structured:
        fields["msg"], being_handled = _portable_message(record.msg, exc_info)
    body = pickle.dumps((fields, being_handled))
    if len(body) > SLACK_BYTES:
        kept = {*_STANDARD_FIELDS, *task_fields}
        fields = {name: fields[name] for name in fields.keys() & (kept | _STRUCTLOG_FIELDS)}
        body = pickle.dumps((fields, being_handled))
        if len(body) > SLACK_BYTES:
            fields |= {"msg": clip(record.getMessage()), "exc_info": None}
            body = pickle.dumps(({name: fields[name] for name in fields.keys() & kept}, None))
    return body


def unpack(body: bytes) -> tuple[logging.LogRecord, Exception | None]:
    """The record, and the exception that its formatter expects to find in `sys.exc_info()`."""
    fields, being_handled = pickle.loads(body)
    return logging.makeLogRecord(fields), being_handled and being_handled[1]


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


class _Deferred:
    """Unpickles as the result of a call."""

    def __init__(self, function: Any, *args: object) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class _Repr(str):
    """A value's repr. Inside a message, it prints as the value would have, without quotes."""

    __repr__ = str.__str__


class _FormattedDict(dict[Any, Any]):
    """A message of some subclass of `dict`. It prints as that class printed it."""

    def __init__(self, items: dict[Any, Any], text: str) -> None:
        super().__init__(items)
        self._text = text

    def __str__(self) -> str:
        return self._text


def _portable(value: Any, text_type: type[str] = str, max_bytes: int = SLACK_BYTES) -> Any:
    """A form of the value that is sure to pickle here, and to load in the host, if only as text."""
    if type(value) is str:
        return clip(value)
    if type(value) in SCALARS:
        return value
    text = f"<{type(value).__name__}>"
    with suppress(Exception):
        text = clip(repr(value))
    with suppress(Exception):
        if len(pickled := pickling.dumps(value)) <= max_bytes:
            return _Deferred(_load_or, pickled, text_type(text))
    return text_type(text)


def _portable_message(message: Any, exc_info: _Deferred | None) -> tuple[Any, _Deferred | None]:
    """A dict to be rendered by the host's formatter, and the exception that it refers to, if any.

    structlog leaves `exc_info` in the dict as it was given: a triple, an exception, or True for the
    one that is being handled.
    """
    items = _portable_tree(dict(message), (id(message),))
    given, being_handled = message.get("exc_info"), None
    if given is True:
        being_handled = exc_info or _portable_exc_info(sys.exc_info())
    elif isinstance(given, BaseException):
        items["exc_info"] = _portable_error(given, given.__traceback__)
    elif triple := _portable_exc_info(given):
        items["exc_info"] = triple
    if type(message) is not dict:
        items = _Deferred(_FormattedDict, items, clip(str(message)))
    return items, being_handled


def _portable_tree(value: Any, parents: tuple[int, ...]) -> Any:
    """Treat each leaf separately, so that one that cannot cross does not flatten the others."""
    kind = type(value)
    if kind not in (dict, list, tuple) or id(value) in parents or len(parents) > _MAX_MESSAGE_DEPTH:
        return _portable(value, _Repr, _MAX_PART_BYTES)
    parents += (id(value),)
    if kind is dict:
        return {_portable(key, _Repr): _portable_tree(each, parents) for key, each in value.items()}
    return kind([_portable_tree(each, parents) for each in value])


def _portable_exc_info(exc_info: object) -> _Deferred | None:
    match exc_info:
        case (_, BaseException() as error, TracebackType() | None as trace):
            return _Deferred(_exc_info_of, _portable_error(error, trace))
    return None


def _portable_error(error: BaseException, trace: TracebackType | None) -> _Deferred:
    body = exceptions.pack_logged(error, trace, _MAX_PART_BYTES)
    return _Deferred(exceptions.unpack, body, _load)


def _exc_info_of(error: Exception) -> tuple[type[Exception], Exception, TracebackType | None]:
    return type(error), error, error.__traceback__


def _load(pickled: bytes) -> Any:
    """Records are handled on the loop and in order, so they cannot wait for an import."""
    try:
        return pickling.loads_without_importing(pickled)
    except pickling.ImportNeeded as needed:
        raise ImportError(f"{needed} is not loaded") from None


def _load_or(pickled: bytes, text: str) -> Any:
    with suppress(Exception):
        return _load(pickled)
    return text
