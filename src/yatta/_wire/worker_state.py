"""Keeps what an executor's initializer has set, for the functions that later cross by value.

Such a function brings the host's values of its globals, its enclosing variables and its classes'
attributes. Any of those that the initializer assigned or changed is the worker's own from then on,
and the host's value is dropped. A copy's namespace and cells are known by their *origin*: the pid
of the process that sent them, and their `id` there.
"""

from __future__ import annotations

import dis
import functools
import pickle
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, cast

from yatta._wire import segments
from yatta._wire.pickling import CACHED_FUNCTION, PROTOCOL

Origin = tuple[int, int]
Namespace = dict[str, Any]

_namespaces: dict[Origin, Namespace] = {}
_cells: dict[Origin, CellType] = {}
_classes: set[type] = set()
_functions: list[FunctionType] = []  # the copies that came with the initializer
_own_names: dict[int, set[str]] = {}  # by the `id` of a namespace or a class that is kept alive
# What the initializer may have assigned, to the very value that it had, as in `count = 0`. Each is
# the worker's own for as long as the host sends that value. By the `id` of a namespace or a cell.
_unchanged: dict[tuple[int, str], object] = {}
_is_recording = False

_CONSTANTS = (type(None), bool, int, float, str, bytes)


def run_initializer(load: Callable[[], tuple[Callable[..., object], Any]]) -> object:
    """Unpickle an initializer and its arguments, call it, and note which variables it changed."""
    global _is_recording
    _is_recording = True
    try:
        function, args = load()
    finally:
        _is_recording = False
    namespaces = {origin: _Snapshot(each) for origin, each in _namespaces.items()}
    cells = {origin: _Snapshot(_contents(cell)) for origin, cell in _cells.items()}
    classes = {kind: _Snapshot(vars(kind)) for kind in _classes}
    module, helpers = _imported_functions(function)
    imported = _Snapshot(module, {name for each in helpers for name in _names_in(each)})
    assigned = set(_assignments_in([*_functions, *helpers]))
    _functions.clear()

    result = function(*args)

    def own_names(before: _Snapshot, scope: object, variables: Namespace) -> set[str]:
        names = before.changes(variables)
        for name in variables.keys() - names:
            if (id(scope), name) in assigned and type(variables[name]) in _CONSTANTS:
                _unchanged[id(scope), name] = variables[name]
                names.add(name)
        return names

    if changed := own_names(imported, module, module):
        _own_names[id(module)] = changed
    for origin, before in namespaces.items():
        namespace = _namespaces[origin]
        if changed := own_names(before, namespace, namespace):
            _own_names[id(namespace)] = changed
            with suppress(KeyError, ImportError):
                give_to(import_module(namespace["__name__"]), namespace["__name__"])
        else:
            del _namespaces[origin]
    for origin, before in cells.items():
        if not own_names(before, _cells[origin], _contents(_cells[origin])):
            del _cells[origin]
    for kind, before in classes.items():
        _own_names[id(kind)] = before.changes(vars(kind))
    return result


def give_to(module: ModuleType, name_in_host: str) -> None:
    """Let a module's importable functions see what an initializer set in a copy of its globals."""
    for namespace in _namespaces.values():
        if namespace.get("__name__") == name_in_host:
            own = _own_names.get(id(namespace), set()) & namespace.keys()
            vars(module).update({name: namespace[name] for name in own})


def is_in_use() -> bool:
    return _is_recording or bool(_own_names or _cells)


def namespace_for(origin: Origin, fresh: Namespace) -> Namespace:
    if _is_recording:
        return _namespaces.setdefault(origin, fresh)
    # A shared value loads in the middle of a call, whose globals it must not overwrite.
    return fresh if segments.is_loading() else _namespaces.get(origin, fresh)


def cell_for(origin: Origin, fresh: CellType) -> CellType:
    return _cells.setdefault(origin, fresh) if _is_recording else _cells.get(origin, fresh)


def restore_globals(origin: Origin, function: FunctionType, given: Namespace) -> None:
    """Replace the host's values in `given` with the worker's own."""
    if _is_recording:
        _functions.append(function)
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    for home in getattr(module, "__dict__", {}), _namespaces.get(origin, {}):
        for name in _own_names.get(id(home), set()) & home.keys():
            if not _host_has_changed(home, name, given):
                given[name] = home[name]


def restore_cell(origin: Origin, given: CellType) -> CellType:
    cell = given if _is_recording else _cells.get(origin, given)
    return given if _host_has_changed(cell, "value", _contents(given)) else cell


def drop_own_attributes(kind: type, given: Namespace) -> None:
    if _is_recording:
        _classes.add(kind)
    for name in _own_names.get(id(kind), ()):
        given.pop(name, None)


def _host_has_changed(scope: object, name: str, given: Namespace) -> bool:
    """Whether the host has sent a new value for a variable that the initializer left as it was."""
    if (id(scope), name) not in _unchanged or name not in given:
        return False
    was = _unchanged[id(scope), name]
    if type(given[name]) is type(was) and given[name] == was:
        return False
    _unchanged[id(scope), name] = object()  # from now on, the host's value always wins
    return True


class _Snapshot:
    """Finds the variables that have since been assigned, or whose values have changed in place.

    For an imported module, `named` limits the search for changes in place.
    """

    def __init__(self, variables: Mapping[str, Any], named: set[str] | None = None) -> None:
        self._values = _without_dunders(variables)
        self._is_copy = named is None
        self._digests = {
            name: _digest(value, self._is_copy)
            for name, value in self._values.items()
            if named is None or name in named
        }

    def changes(self, variables: Mapping[str, Any]) -> set[str]:
        return {
            name
            for name, value in _without_dunders(variables).items()
            if name not in self._values
            or value is not self._values[name]
            or (name in self._digests and self._digests[name] != _digest(value, self._is_copy))
        }


class _StatePickler(pickle.Pickler):
    is_copy = False

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if value is int:
            return NotImplemented
        if kind in (FunctionType, CACHED_FUNCTION) or issubclass(kind, type | ModuleType):
            return int, (id(value),)
        if self.is_copy or kind.__module__.partition(".")[0] in ("array", "collections", "numpy"):
            return NotImplemented
        # It was never meant to be pickled, and to try could run a query or fill a lazy object.
        items = dict.items(value) if issubclass(kind, dict) else ()
        attributes = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else None
        slots = [_slot(value, each) for base in kind.__mro__ for each in _slots_of(base)]
        return int, (id(value),), (attributes, slots, list(items))


def _slots_of(kind: type) -> list[MemberDescriptorType]:
    members = vars(kind).values() if "__slots__" in vars(kind) else ()
    return [each for each in members if type(each) is MemberDescriptorType]


def _slot(value: object, slot: MemberDescriptorType) -> object:
    with suppress(AttributeError):
        return slot.__get__(value)
    return None


def _digest(value: object, is_copy: bool) -> int | None:
    digest = 0

    def add(data: Any) -> None:
        nonlocal digest
        digest = zlib.crc32(data.raw() if type(data) is pickle.PickleBuffer else data, digest)

    pickler = _StatePickler(SimpleNamespace(write=add), PROTOCOL, buffer_callback=add)
    pickler.is_copy = is_copy
    try:
        pickler.dump(value)
    except Exception:
        return None
    return digest


def _without_dunders(variables: Mapping[str, Any]) -> Namespace:
    """Python sets some of its own as code runs, such as `__warningregistry__`."""
    return {name: value for name, value in dict(variables).items() if not name.endswith("__")}


def _contents(cell: CellType) -> Namespace:
    try:
        return {"value": cell.cell_contents}
    except ValueError:
        return {}


def _imported_functions(function: Any) -> tuple[Namespace, list[FunctionType]]:
    """If it crossed by name: its module's globals, and it and the helpers there that it names."""
    while isinstance(function, functools.partial):
        function = function.func
    function = getattr(function, "__func__", function)
    if type(function) is not FunctionType or function in _functions:
        return {}, []
    namespace, found = function.__globals__, [function]
    for each in found:
        for helper in map(namespace.get, _names_in(each)):
            is_helper = type(helper) is FunctionType and helper.__globals__ is namespace
            if is_helper and helper not in found:
                found.append(cast(FunctionType, helper))
    return namespace, found


def _names_in(function: FunctionType) -> set[str]:
    return {name for code in _with_nested(function.__code__) for name in code.co_names}


def _assignments_in(functions: Iterable[FunctionType]) -> Iterator[tuple[int, str]]:
    """Each outer variable that they assign, with the `id` of its namespace or its cell."""
    for function in functions:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for code in _with_nested(function.__code__):
            enclosing = cells.keys() & code.co_freevars
            for step in dis.get_instructions(code):
                if step.opname == "STORE_GLOBAL":
                    yield id(function.__globals__), step.argval
                elif step.opname == "STORE_DEREF" and step.argval in enclosing:
                    yield id(cells[step.argval]), "value"


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
