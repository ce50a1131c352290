"""Pickle, with two guards: no descriptor crosses as a bare number, and no load has to import."""

from __future__ import annotations

import copyreg
import functools
import pickle
import sys
import traceback
from collections.abc import Callable, Iterable
from io import BytesIO
from types import FunctionType, ModuleType
from typing import Any

from yatta._wire import arrays, script_names

PROTOCOL = 5
CACHED_FUNCTION: Any = type(functools.cache(abs))  # like a function, it is pickled as its name

_MAX_KNOWN_TYPES = 4096  # a program can make classes as it runs
_MAX_STATE_DEPTH = 4
_LAST_STANDARD_STREAM = 2
_CLASS_GENERATORS = ("dataclasses", "attr._make")  # their `__setstate__` only copies fields


class Pieces(list[Any]):
    """A file-like list of what pickle writes. A large `bytes` arrives here without a copy."""

    write = list.append


class GuardedPickler(pickle.Pickler):
    """Gives special treatment to the few types that need it. Built-in ones never come here."""

    def reducer_override(self, value: Any) -> Any:
        try:
            reducer = _reducers[type(value)]
        except (KeyError, TypeError):
            reducer = _choose_reducer(type(value))
        return NotImplemented if reducer is None else reducer(value)


def dumps(value: object) -> bytes:
    """Pickle a value for another process. Raise `TypeError` if it holds a descriptor."""
    pieces = Pieces()
    GuardedPickler(pieces, PROTOCOL).dump(value)
    return b"".join(pieces)


class ImportNeeded(BaseException):
    """Loading a pickle would import a module, which may take seconds. The argument is its name.

    It is a `BaseException` so that no loader mistakes it for a fault in the pickle.
    """


def is_initializing(module: object) -> bool:
    """Whether a module's import has begun and not ended. Asking does not load a lazy module."""
    if not issubclass(type(module), ModuleType):
        return False
    spec = object.__getattribute__(module, "__dict__").get("__spec__")
    return getattr(spec, "_initializing", False)


def _is_running_here(module: ModuleType) -> bool:
    """Whether this thread is the one importing it, as when it calls `asyncio.run` on import."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(f.f_globals is vars(module) and f.f_code.co_name == "<module>" for f in frames)


class _ImportFreeUnpickler(pickle.Unpickler):
    def find_class(self, module_name: str, name: str) -> Any:
        module = sys.modules.get(module_name)
        # Looking into a module that another thread is importing would wait for that thread.
        if module is None or (is_initializing(module) and not _is_running_here(module)):
            raise ImportNeeded(module_name)
        return super().find_class(module_name, name)


class _ViewReader:
    """A file over a large pickle, which `BytesIO` would copy."""

    def __init__(self, view: memoryview) -> None:
        self._rest = view

    def read(self, size: int) -> Any:
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken

    def readinto(self, target: memoryview) -> int:
        target[:] = self.read(len(target))
        return len(target)

    def readline(self) -> bytes:
        raise pickle.UnpicklingError("this protocol has no lines")


def loads_without_importing(data: Any, *, buffers: Iterable[Any] = ()) -> Any:
    """Like `pickle.loads`, but raise `ImportNeeded` instead of importing. It is for the loop."""
    if type(data) is bytes and pickle.STACK_GLOBAL not in data:
        return pickle.loads(data, buffers=buffers)  # it names no class or function
    file = BytesIO(data) if type(data) is bytes else _ViewReader(data)
    return _ImportFreeUnpickler(file, buffers=buffers).load()


# Either `pickle.loads` or `loads_without_importing`.
Loader = Callable[..., Any]
Reducer = Callable[[Any], Any]

_reducers: dict[type, Reducer | None] = {}
# The names in `__main__` that the other process can find. None, which costs nothing, means all.
_main_names: frozenset[str] | None = None


def limit_main_to(names: frozenset[str] | None) -> None:
    """From now on, refuse to pickle by name whatever else `__main__` defines."""
    global _main_names
    if names is not None:
        was_unlimited = _main_names is None
        _main_names = names if _main_names is None else names & _main_names
        if was_unlimited:
            _reducers.clear()


def has_name(definition: Any) -> bool:
    """Whether another process can find this function or class by its module and its name."""
    if definition.__module__ == "__main__" and script_names.is_notebook():
        limit_main_to(frozenset())  # a kernel can take `__main__` over after a runtime has started
    if _is_hidden(definition):
        return False
    found: object = sys.modules.get(definition.__module__)
    for part in definition.__qualname__.split("."):
        found = None if part.startswith("<") else getattr(found, part, None)
    return found is definition


def forget_classes(kinds: Iterable[type]) -> None:
    for kind in kinds:
        _reducers.pop(kind, None)


def _is_hidden(definition: Any) -> bool:
    return (
        definition.__module__ == "__main__"
        and _main_names is not None
        and definition.__qualname__.partition(".")[0] not in _main_names
    )


def _refuse_hidden(definition: Any) -> Any:
    if _is_hidden(definition):
        raise pickle.PicklingError(f"no other process can import {definition.__qualname__}")
    return NotImplemented


def _choose_reducer(kind: type) -> Reducer | None:
    reducer = arrays.reducer_for(kind, PROTOCOL)
    if kind is FunctionType or kind is CACHED_FUNCTION or issubclass(kind, type):
        reducer = None if _main_names is None else _refuse_hidden
    elif reducer is None and _may_hold_descriptor(kind):
        reducer = _refuse_descriptor
    if len(_reducers) >= _MAX_KNOWN_TYPES:
        _reducers.clear()
    if type(kind).__hash__ is not None:
        _reducers[kind] = reducer
    return reducer


def _may_hold_descriptor(kind: Any) -> bool:
    """Whether it has `fileno`, and its author has not provided for its being pickled."""
    has_own_pickling = (
        kind.__reduce_ex__ is not object.__reduce_ex__
        or kind.__reduce__ is not object.__reduce__
        or (
            hasattr(kind, "__setstate__")
            and getattr(kind.__setstate__, "__module__", "") not in _CLASS_GENERATORS
        )
        or kind in copyreg.dispatch_table
    )
    # Asking a `SpooledTemporaryFile` for its descriptor would move it from memory to disk.
    return hasattr(kind, "fileno") and not has_own_pickling and not hasattr(kind, "rollover")


def _refuse_descriptor(value: Any) -> Any:
    try:
        descriptor = value.fileno()
    except Exception:
        return NotImplemented  # it is closed, or never had one
    if type(descriptor) is not int or descriptor < 0:
        return NotImplemented
    # A wrapper of a standard stream means the same in a worker. A pipe has such a number only in a
    # program that has closed its own streams.
    if descriptor <= _LAST_STANDARD_STREAM and not hasattr(value, "recv_bytes"):
        return NotImplemented
    if _contains(
        value if isinstance(value, tuple) else value.__getstate__(), descriptor, _MAX_STATE_DEPTH
    ):
        raise TypeError(
            f"a {type(value).__name__} holds the file descriptor {descriptor}, and in another "
            "process that number is some other file"
        )
    return NotImplemented


def _contains(state: Any, number: int, depth: int) -> bool:
    if isinstance(state, int) or not depth:
        return isinstance(state, int) and state == number
    if not isinstance(state, dict | list | tuple):
        state = object.__getstate__(state) if hasattr(state, "__dict__") else ()
    parts = state.values() if isinstance(state, dict) else state or ()
    return any(_contains(part, number, depth - 1) for part in parts)
