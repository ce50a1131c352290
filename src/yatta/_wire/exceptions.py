"""Carries a handler's exception to its caller, with its frames, its causes and its members.

Each of those exceptions crosses separately, so one that cannot be rebuilt spoils no other. Each
goes both whole and in parts, because only the host knows which classes it can import. If the whole
does not load, the parts make a stand-in.
"""

from __future__ import annotations

import pickle
import reprlib
import traceback
from contextlib import suppress
from itertools import islice
from types import TracebackType
from typing import Any, NamedTuple

from yatta._errors import RemoteError, WorkerTraceback
from yatta._wire import by_value, stand_ins, tracebacks
from yatta._wire.frames import SLACK_BYTES
from yatta._wire.pickling import PROTOCOL, Loader
from yatta._wire.values import text_of

# Longer texts are clipped, so that one exception's always fit within `frames.SLACK_BYTES`.
_MAX_TEXT_CHARS = 50_000
_MAX_BRIEF_CHARS = 200
_MAX_PARTS = 256  # of a stand-in's arguments, and of its attributes
_MISSING: Any = object()
_set = object.__setattr__  # a frozen dataclass refuses ordinary assignment


class _Entry(NamedTuple):
    """One exception. It names others by their place in the list, where the raised one is first."""

    type_name: str
    message: str
    text: str  # the formatted traceback, which only the raised one and groups' members have
    frames: list[tracebacks.Location]
    cause: int | None
    context: int | None
    members: list[int]
    whole: bytes | None  # a pickle of the exception. For a group, it is of the class alone
    bases: list[bytes]  # nearest first, beginning with its own class
    args: list[tuple[bytes | None, str]]  # each pickled if possible, and as text
    attributes: dict[str, bytes | None]


def pack(error: BaseException, max_bytes: int) -> bytes:
    """Pack an exception for its caller. Its pickles take no more than `max_bytes` in all."""
    return _pack(error, tracebacks.skip_worker_frames(error.__traceback__), max_bytes, True)


def pack_logged(error: BaseException, trace: TracebackType | None, max_bytes: int) -> bytes:
    """Pack a log record's exception. It keeps its own cause, since the record has the text."""
    return _pack(error, trace, max_bytes, False)


def unpack(body: bytes, load: Loader = pickle.loads) -> Exception:
    """Rebuild the exception, or else a stand-in. Its cause is the worker's traceback."""
    entries = [_Entry(*fields) for fields in pickle.loads(body)]
    built: dict[int, Exception] = {}
    errors = [_build(entries, index, built, load) for index in range(len(entries))]
    for error, entry in zip(errors, entries, strict=True):
        _set(error, "__traceback__", tracebacks.rebuild(entry.frames))
        last = error
        if entry.text:
            last = WorkerTraceback(entry.text)
            _set(error, "__cause__", last)
        if entry.cause is not None:
            _set(last, "__cause__", errors[entry.cause])
        elif entry.context is not None:
            _set(last, "__context__", errors[entry.context])
    return errors[0]


def clip(text: str, max_chars: int = _MAX_TEXT_CHARS) -> str:
    """Shorten a long text by cutting out its middle."""
    half = max_chars // 2
    return text if len(text) <= max_chars else f"{text[:half]} [...] {text[-half:]}"


def _pack(error: BaseException, trace: TracebackType | None, max_bytes: int, text: bool) -> bytes:
    """Pack in full if that fits. Otherwise be brief about the others, or at last leave them out."""
    for brief, alone in ((False, False), (True, False), (True, True)):
        body = _Packer(max_bytes, text, brief, alone).pack(error, trace)
        if len(body) <= max_bytes + SLACK_BYTES * 3 // 4:
            break
    return body


class _Packer:
    """Lists an exception and those that it leads to, within one allowance for all their pickles."""

    def __init__(self, max_bytes: int, with_text: bool, brief: bool, alone: bool) -> None:
        self._bytes_left = max_bytes
        self._with_text, self._brief, self._alone = with_text, brief, alone
        self._errors: list[BaseException] = []
        self._places: dict[int, int] = {}
        self._members: set[int] = set()
        self._classes: dict[int, bytes | None] = {}

    def pack(self, raised: BaseException, trace: TracebackType | None) -> bytes:
        self._place(raised)
        entries = [self._describe(raised, trace, True)]
        while len(entries) < len(self._errors):  # describing one can add others
            error = self._errors[len(entries)]
            entries.append(self._describe(error, error.__traceback__, False))
        return pickle.dumps([tuple(entry) for entry in entries], PROTOCOL)

    def _place(self, error: BaseException | None) -> int | None:
        if error is None or (self._alone and self._errors):
            return None
        if id(error) not in self._places:
            self._places[id(error)] = len(self._errors)
            self._errors.append(error)
        return self._places[id(error)]

    def _describe(self, error: BaseException, trace: TracebackType | None, first: bool) -> _Entry:
        kind, message = type(error), text_of(error)
        name = kind.__qualname__
        if kind.__module__ != "builtins":
            name = f"{kind.__module__}.{name}"
        in_full = first or not self._brief
        has_text = self._with_text and in_full and (first or id(error) in self._members)
        hides_context = error.__suppress_context__ or error.__cause__ is not None
        entry = _Entry(
            type_name=clip(name),
            message=clip(message, _MAX_TEXT_CHARS if in_full else _MAX_BRIEF_CHARS),
            text=clip(_format_traceback(error, trace)) if has_text else "",
            frames=tracebacks.locate(trace if in_full else None),
            cause=self._place(error.__cause__),
            context=None if hides_context else self._place(error.__context__),
            members=[],
            whole=None,
            bases=[],
            args=[],
            attributes={},
        )
        if _is_safe_to_raise(error):
            with suppress(Exception):  # its class can override anything
                return self._add_pickles(entry, error, message)
        return entry

    def _add_pickles(self, entry: _Entry, error: BaseException, message: str) -> _Entry:
        kinds = [kind for kind in type(error).__mro__ if kind not in Exception.__mro__]
        args = error.args
        if isinstance(error, BaseExceptionGroup):
            self._members.update(map(id, error.exceptions))
            entry.members.extend(p for p in map(self._place, error.exceptions) if p is not None)
            whole, args = self._dump_class(type(error)), (clip(error.message), *args[2:])
        else:
            whole = self._spend(_checked_pickle(error, message))
        entry.bases.extend(filter(None, map(self._dump_class, kinds)))
        for arg in args[:_MAX_PARTS]:
            pickled = self._spend(_dump(arg))
            entry.args.append((pickled, "" if pickled and type(arg) is str else _as_text(arg)))
        for name, value in islice(stand_ins.attributes_of(error).items(), _MAX_PARTS):
            entry.attributes[str(name)] = self._spend(_dump(value))
        return entry._replace(whole=whole)

    def _dump_class(self, kind: type) -> bytes | None:
        if id(kind) not in self._classes:
            self._classes[id(kind)] = _dump(kind)
        return self._classes[id(kind)]

    def _spend(self, pickled: bytes | None) -> bytes | None:
        if pickled is None or len(pickled) > self._bytes_left:
            return None
        self._bytes_left -= len(pickled)
        return pickled


class _WithoutInit:
    """Wraps an exception so that unpickling rebuilds it without calling its `__init__`."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        error = self._error
        return stand_ins.create, (type(error), error.args, stand_ins.attributes_of(error))


def _is_safe_to_raise(error: object) -> bool:
    """Whether this exception may be raised in a caller.

    A future refuses StopIteration, and the likes of SystemExit would end the caller's program.
    """
    return isinstance(error, Exception) and not isinstance(error, StopIteration)


def _checked_pickle(error: BaseException, message: str) -> bytes | None:
    """A pickle that loads as the same type and, if possible, with the same message.

    Ordinary pickling passes `args` to `__init__`, which many classes reject or format a second
    time. So each form is loaded here as a check, and the second form skips `__init__`.
    """
    loadable = None
    for form in (error, _WithoutInit(error)):
        with suppress(BaseException):
            pickled = _dumps(form)
            copy = pickle.loads(pickled)
            if type(copy) is type(error):
                if text_of(copy) == message:
                    return pickled
                # Keep it as a fallback: the messages may differ only in an object's address.
                loadable = loadable or pickled
    return loadable


def _dump(value: object) -> bytes | None:
    with suppress(BaseException):
        return _dumps(value)
    return None


def _dumps(value: object) -> bytes:
    # A class that a library makes as it runs is not copied. Its stand-in has the bases that a
    # caller can catch, and brings none of the library's state along.
    return by_value.dumps(value, is_reply=True, may_copy=False)


def _as_text(value: object) -> str:
    with suppress(BaseException):
        return clip(value if type(value) is str else reprlib.repr(value), _MAX_BRIEF_CHARS)
    return f"<{type(value).__name__}>"


def _format_traceback(error: BaseException, trace: TracebackType | None) -> str:
    try:
        return "".join(traceback.format_exception(type(error), error, trace))
    except BaseException:
        return "".join(traceback.format_tb(trace))


def _build(
    entries: list[_Entry], index: int, built: dict[int, Exception], load: Loader
) -> Exception:
    """Build an entry's exception once, after its members."""
    if index not in built:
        entry = entries[index]
        members = [_build(entries, member, built, load) for member in entry.members]
        whole = _load(entry.whole, load)
        built[index] = whole if _is_safe_to_raise(whole) else _assemble(entry, whole, members, load)
    return built[index]


def _assemble(entry: _Entry, kind: Any, members: list[Exception], load: Loader) -> Exception:
    """Build from the parts: a group of its own class if nothing is missing, or else a stand-in."""
    args = tuple(_load(pickled, load, text) for pickled, text in entry.args)
    loaded = {name: _load(pickled, load) for name, pickled in entry.attributes.items()}
    attributes = {name: value for name, value in loaded.items() if value is not _MISSING}
    if members:
        args = (args[0], members, *args[1:])
        if kind is not _MISSING and len(attributes) == len(loaded):
            with suppress(Exception):
                return stand_ins.create(kind, args, attributes)
    plain = RemoteError(entry.message, type_name=entry.type_name, traceback=entry.text)
    bases = [base for each in entry.bases if (base := _load(each, load)) is not _MISSING]
    with suppress(Exception):
        error = stand_ins.stand_in(bases, args, attributes, plain)
        if _is_safe_to_raise(error):
            return error
    return plain


def _load(pickled: bytes | None, load: Loader, default: Any = _MISSING) -> Any:
    if pickled is not None:
        with suppress(Exception, SystemExit):  # importing a script can call `sys.exit`
            return load(pickled)
    return default
