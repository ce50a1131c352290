"""Copies an enumeration with its members as they are, and not as their values would make them.

cloudpickle makes each member from its value alone. That loses aliases, and whatever the class's
`__new__` and `__init__` gave the member.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import Flag
from typing import Any

# A member's name and value, and the arguments that make an equal object of its mixed-in type.
_Member = tuple[str, object, tuple[object, ...]]
_Fill = Callable[[type, Any], object]


def reduce(kind: Any, fill: _Fill, state: Any) -> tuple[Any, Any, _Fill, Any]:
    """Replace cloudpickle's way to make the class, and extend its way to fill it."""
    attributes, _ = state
    members, states = list[_Member](), []
    for name, member in kind.__members__.items():
        attributes.pop(name, None)
        members.append((name, member._value_, _arguments_of(member)))
        states.append((member, object.__getstate__(member)))
    # A flag's table also caches combinations, which are made again on demand.
    by_value = {} if issubclass(kind, Flag) else kind._value2member_map_
    names = kind.__name__, kind.__qualname__, kind.__module__
    arguments = type(kind), *names, kind.__bases__, members
    return _make, arguments, _fill, (attributes, (fill, states, by_value))


def _arguments_of(member: Any) -> tuple[object, ...]:
    mixed_in = member._member_type_
    if mixed_in.__new__ is object.__new__:
        return ()
    if hasattr(mixed_in, "__getnewargs__"):
        return tuple(mixed_in.__getnewargs__(member))
    if mixed_in.__reduce__ is not object.__reduce__:
        return tuple(mixed_in.__reduce__(member)[1])
    return member._value_ if isinstance(member._value_, tuple) else (member._value_,)


def _make(
    metaclass: Any, name: str, qualname: str, module: str, bases: Any, members: list[_Member]
) -> type:
    remaining = iter(members)

    def new(kind: Any, *_: object) -> object:
        _name, value, arguments = next(remaining)
        member = kind._member_type_.__new__(kind, *arguments)
        if isinstance(member, list | dict | set):  # their `__new__` leaves them empty
            kind._member_type_.__init__(member, *arguments)
        member._value_ = value
        return member

    namespace = metaclass.__prepare__(name, bases)
    namespace["__module__"], namespace["__qualname__"] = module, qualname
    namespace["__new__"], namespace["__init__"] = new, lambda *_: None
    for index, (member_name, _, _) in enumerate(members):
        namespace[member_name] = index
    kind: type = metaclass.__new__(metaclass, name, bases, namespace)
    for temporary in {"__init__", "__new_member__"} & vars(kind).keys():
        delattr(kind, temporary)
    return kind


def _fill(kind: Any, state: Any) -> None:
    attributes, (fill, states, by_value) = state
    fill(kind, (attributes, {}))
    kind._value2member_map_.update(by_value)
    for member, own in states:
        in_dict, in_slots = own if isinstance(own, tuple) else (own, {})
        vars(member).update(in_dict)
        for name, value in in_slots.items():
            object.__setattr__(member, name, value)
