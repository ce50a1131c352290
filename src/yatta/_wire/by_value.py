"""The slower pickler, for what pickle refuses: a `Shared`, or a function or class with no name.

cloudpickle takes such definitions apart, and is imported only when the first one is met.

A class that a host sends is *lent*: the worker's replies refer to it by a token, and the call keeps
it alive in the host. If it came back by value, cloudpickle would overwrite the host's own class
with the worker's copy, whose methods have copies of the host's globals.
"""

from __future__ import annotations

import copyreg
import functools
import importlib
import io
import marshal
import os
import pickle
import sys
import typing
from collections.abc import Callable
from enum import EnumType
from types import CodeType, FunctionType, ModuleType
from typing import Any, NoReturn
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from yatta._threads import RLock
from yatta._wire import enums, lazy_annotations, pickling, script_names, segments, worker_state
from yatta._wire.pickling import CACHED_FUNCTION, PROTOCOL, GuardedPickler, Pieces, Reducer
from yatta._wire.segments import Shared
from yatta._wire.worker_state import Origin

# What pickle raises for an object that it cannot find by name.
NAME_ERRORS = (pickle.PicklingError, AttributeError)

_IMMUTABLE_TYPE = 1 << 8

_classes: WeakValueDictionary[bytes, type] = WeakValueDictionary()
_tokens: WeakKeyDictionary[type, bytes] = WeakKeyDictionary()
_copies: WeakSet[type] = WeakSet()  # the classes that were defined in another process
_borrowed: WeakSet[type] = WeakSet()  # those that a host has lent
_filled: WeakSet[type] = WeakSet()  # the copies that have been given their attributes
_registering = RLock()


class WithAttachments:
    """Packed arguments, with the segments and the lent classes that they refer to."""

    __slots__ = ("attachments", "payload")

    def __init__(self, payload: Any, attachments: list[object]) -> None:
        self.payload = payload
        self.attachments = attachments

    def __len__(self) -> int:
        return len(self.payload)

    def __reduce__(self) -> NoReturn:
        raise pickle.PicklingError("only a ValuePickler passes attachments on")


class Standalone:
    """Arrives as `value`, with all that is from `__main__` copied, so that no script is imported.

    It takes whatever cloudpickle does, and copies the modules that are registered with that.
    `reducer` is asked first about each object that is not built in.
    """

    def __init__(self, value: object, reducer: Reducer | None = None) -> None:
        self.value = value
        self.reducer = reducer

    def __reduce__(self) -> NoReturn:
        raise pickle.PicklingError("only a ValuePickler copies functions")


class ValuePickler(GuardedPickler):
    """Set `attachments` for a call, whose sender will keep them, and `is_reply` for a reply."""

    attachments: list[object] | None = None
    originals: list[object] | None = None  # takes what a worker may go on knowing by its `id`
    is_reply = False
    may_copy = True
    _standalone: Standalone | None = None
    _cloudpickler: Any = None

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType or kind is CACHED_FUNCTION or issubclass(kind, type):
            return self._reduce_definition(value)
        if self.attachments is not None:
            if kind is Shared:
                self.attachments.append(segment := segments.segment_of(value))
                return segment.__reduce__()
            if kind is WithAttachments:
                self.attachments += value.attachments
                return _same, (value.payload,)
        if kind is Standalone:
            self._standalone = value
            self._load_cloudpickle()
            return _same, (value.value,)
        reducer = self._standalone and self._standalone.reducer
        if reducer and (reduced := reducer(value)) is not NotImplemented:
            return reduced
        if self._cloudpickler is not None:
            if kind is ModuleType and not self._must_copy(value.__name__, with_main=False):
                return _reduce_module(value)
            reducer = _reducer_for_part(kind) or lazy_annotations.reduce_reference
            if (reduced := reducer(value)) is not NotImplemented:
                return reduced
        return super().reducer_override(value)

    def dump(self, value: Any, /) -> None:
        self._copied: list[type] = []
        try:
            super().dump(value)
        finally:
            pickling.forget_classes(self._copied)  # or each fresh one would be kept for long

    def _reduce_definition(self, definition: Any) -> Any:
        is_class = isinstance(definition, type)
        if self.is_reply and is_class and _borrowed and definition in _borrowed:
            self._copied.append(definition)
            return _own_class, (_tokens[definition], definition.__qualname__)
        if not self.may_copy or type(definition) in copyreg.dispatch_table:
            return super().reducer_override(definition)
        if pickling.has_name(definition) and not self._must_copy(definition.__module__):
            return NotImplemented
        if not is_class and not isinstance(definition, FunctionType):
            return _cache, (definition.__wrapped__, definition.cache_parameters())
        self._load_cloudpickle()
        return self._reduce_class(definition) if is_class else self._reduce_function(definition)

    def _must_copy(self, module: str, *, with_main: bool = True) -> bool:
        """Whether what a module defines crosses by value even if it has a name."""
        if self._standalone is None:
            return False
        if module == "__main__":
            return with_main
        registered = sys.modules["cloudpickle"].list_registry_pickle_by_value()
        return any(f"{module}.".startswith(f"{each}.") for each in registered)

    def _load_cloudpickle(self) -> None:
        if self._cloudpickler is None:
            import cloudpickle

            self._cloudpickler = cloudpickle.Pickler(io.BytesIO(), PROTOCOL)

    def _reduce_function(self, function: FunctionType) -> Any:
        reduced = self._cloudpickler.reducer_override(lazy_annotations.readable(function))
        if reduced is NotImplemented:
            return reduced
        make, arguments, state, _, _, fill = reduced
        scopes = function.__globals__, *(function.__closure__ or ())
        if self.originals is not None:
            self.originals += scopes
        pid = os.getpid()
        origins = [(pid, id(each)) for each in scopes]
        filling = origins, fill, state
        return _make_function, (origins, make, arguments), filling, None, None, _fill_function

    def _reduce_class(self, definition: Any) -> Any:
        reduced = self._cloudpickler.reducer_override(definition)
        if reduced is NotImplemented or len(reduced) == 2:
            return reduced  # a built-in class
        if definition.__flags__ & _IMMUTABLE_TYPE:
            return NotImplemented  # it is written in C
        make, arguments, state, _, _, fill = reduced
        attributes, _ = state
        attributes |= lazy_annotations.of_class(definition)
        if isinstance(definition, EnumType):
            make, arguments, fill, state = enums.reduce(definition, fill, state)
        elif _declares_slots(definition):
            # cloudpickle leaves them out, so the copy's instances would not fit the original.
            _, _, _, namespace, *_ = arguments
            namespace["__slots__"] = definition.__slots__
        self._copied.append(definition)
        is_lent = False
        if self.attachments is not None:
            self.attachments.append(definition)
            is_lent = definition not in _copies or definition in _borrowed
        identity = _register(definition, os.urandom(16)), is_lent
        return _make_class, (*identity, make, arguments), (fill, state), None, None, _fill_class


def dumps(value: object, *, is_reply: bool = False, may_copy: bool = True) -> bytes:
    """Like `pickling.dumps`. Without `may_copy`, it adds only the classes that a host has lent."""
    try:
        return pickling.dumps(value)
    except NAME_ERRORS:
        pickler = ValuePickler(pieces := Pieces(), PROTOCOL)
    pickler.is_reply, pickler.may_copy = is_reply, may_copy
    pickler.dump(value)
    return b"".join(pieces)


def note_script() -> None:
    """Call this before pickling for a worker, and while Python still knows the script's file."""
    pickling.limit_main_to(script_names.importable_names())


def _declares_slots(kind: type) -> bool:
    """A `NamedTuple` makes its own, and refuses any that it is given."""
    is_named_tuple = typing.NamedTuple in vars(kind).get("__orig_bases__", ())
    return "__slots__" in vars(kind) and not is_named_tuple


def _reducer_for_part(kind: type) -> Reducer | None:
    """For what definitions are made of and refer to, such as code, cells and modules."""
    if type(kind).__hash__ is None:
        return None
    own_table = sys.modules["cloudpickle"].Pickler.dispatch_table.maps[0]
    return _PARTS.get(kind) or own_table.get(kind)


def _reduce_module(module: ModuleType) -> Any:
    if sys.modules.get(module.__name__) is module:
        return _import, (module.__name__,)
    return sys.modules["cloudpickle"].Pickler.dispatch_table[ModuleType](module)


def _reduce_text_file(file: object) -> Any:
    """cloudpickle would send a copy of an open file's text, in which writes would be lost."""
    for name in ("stdout", "stderr"):
        if file is getattr(sys, name):
            return getattr, (sys, name)
    return NotImplemented


_PARTS: dict[type, Reducer] = {
    # cloudpickle leaves out the name of the file, which a traceback needs.
    CodeType: lambda code: (_load_code, (marshal.dumps(code),)),
    io.TextIOWrapper: _reduce_text_file,
    functools.cached_property: lambda it: (type(it), (it.func,), {"attrname": it.attrname}),
    typing.NewType: lambda it: (typing.NewType, (it.__name__, it.__supertype__)),
}


def _register(kind: type, token: bytes) -> bytes:
    with _registering:
        token = _tokens.setdefault(kind, token)
        _classes[token] = kind
    return token


# Pickles call the rest.


def _same(value: object) -> object:
    return value


def _import(name: str) -> ModuleType:
    __import__(name)  # unlike `import_module`, this shows a worker that the importer is Yatta
    return importlib.import_module(name)


def _cache(function: Callable[..., Any], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _load_code(marshalled: bytes) -> Any:
    _expect_copies()
    return marshal.loads(marshalled)


def _make_function(origins: list[Origin], make: Callable[..., object], arguments: Any) -> object:
    if not worker_state.is_in_use():
        return make(*arguments)
    code, namespace, name, defaults, closure = arguments
    closure = closure and tuple(map(worker_state.cell_for, origins[1:], closure))
    return make(code, worker_state.namespace_for(origins[0], namespace), name, defaults, closure)


def _fill_function(function: FunctionType, filling: Any) -> None:
    origins, fill, (attributes, parts) = filling
    if worker_state.is_in_use():
        worker_state.restore_globals(origins[0], function, parts["__globals__"])
        if cells := parts["__closure__"]:
            parts["__closure__"] = tuple(map(worker_state.restore_cell, origins[1:], cells))
    fill(function, (attributes, parts))


def _make_class(token: bytes, is_lent: bool, make: Callable[..., type], arguments: Any) -> type:
    _expect_copies()
    if (kind := _classes.get(token)) is None:
        kind = make(*arguments)
        if kind not in _tokens:
            _copies.add(kind)
        _register(kind, token)
    if is_lent:
        _borrowed.add(kind)
    return kind


def _fill_class(kind: type, state: tuple[Callable[[type, Any], object], Any]) -> None:
    # A shared value has the class as it was long ago, which must not replace what a call brought.
    if kind in _copies and not (kind in _filled and segments.is_loading()):
        fill, attributes = state
        worker_state.drop_own_attributes(kind, attributes[0])
        fill(kind, attributes)
        _filled.add(kind)


def _own_class(token: bytes, name: str) -> type:
    if (kind := _classes.get(token)) is None:
        raise pickle.UnpicklingError(f"the class {name} no longer exists in the host")
    return kind


def _expect_copies() -> None:
    """In a worker, to look a copy up in `__main__`, as pickle would, imports the host's script."""
    if sys.modules["__main__"].__name__ != "__main__":
        pickling.limit_main_to(frozenset())
