"""Takes an exception apart, and builds it again or builds a `RemoteError` that has its bases."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from types import BuiltinFunctionType, MemberDescriptorType, new_class
from typing import Any

from yatta._errors import RemoteError

# Their members are not state to copy: a group's are read-only, and `AttributeError.obj` can be
# anything at all.
_SKIPPED_CLASSES = (BaseException, BaseExceptionGroup, AttributeError)


def attributes_of(error: BaseException) -> dict[str, Any]:
    """Its `__dict__`, its slots, and what a built-in class keeps elsewhere, such as `errno`."""
    attributes = dict(vars(error))
    for kind in type(error).__mro__[:-2]:
        for name, member in vars(kind).items():
            if type(member) is MemberDescriptorType and kind not in _SKIPPED_CLASSES:
                with suppress(AttributeError):
                    value = member.__get__(error)
                    # A built-in class reports an unset member as None, but prints a None once set.
                    if value is not None or kind.__module__ != "builtins":
                        attributes[name] = value
    return attributes


def create(kind: type[Any], args: tuple[Any, ...], attributes: dict[str, Any]) -> Exception:
    """Make an exception without its class's own `__new__` and `__init__`, whatever they take."""
    native: Any = kind
    while not isinstance(vars(native).get("__new__"), BuiltinFunctionType):
        native = native.__base__
    error: Exception = native.__new__(kind, *args[:2] if native is BaseExceptionGroup else ())
    for name, value in {"args": args, **attributes}.items():
        with suppress(AttributeError):  # the class has a read-only attribute of this name
            object.__setattr__(error, name, value)
    return error


def stand_in(
    bases: Iterable[type], args: tuple[Any, ...], attributes: dict[str, Any], plain: RemoteError
) -> Exception:
    """Extend `plain` with these attributes, and with as many of these bases as allow it."""
    attributes = attributes | vars(plain)
    error = create(RemoteError, plain.args, attributes)
    accepted: tuple[type, ...] = ()
    for base in bases:
        if base not in type(error).__mro__:
            with suppress(Exception):  # it is final, or its `__init_subclass__` wants more
                error = _create_derived((*accepted, base), args, attributes, str(plain))
                accepted += (base,)
    return error


def _create_derived(
    bases: tuple[type, ...], args: tuple[Any, ...], attributes: dict[str, Any], text: str
) -> Exception:
    error = create(_derive(bases), args, attributes | {"_remote_text": text})
    # Printing a traceback looks this up. Fail now if `__getattr__` needs what did not cross.
    getattr(error, "__notes__", None)
    return error


@lru_cache(maxsize=512)
def _derive(bases: tuple[type, ...]) -> type:
    """A subclass of `RemoteError` and of `bases`. It has no importable name to be pickled by."""

    def describe(error: Any) -> Any:
        return error._remote_text

    def reduce(error: Any, protocol: int = 0) -> tuple[Any, ...]:
        return _create_derived, (bases, error.args, attributes_of(error), str(error))

    namespace: dict[str, Any] = {
        "__module__": RemoteError.__module__,
        "__str__": describe,
        "__repr__": lambda error: f"RemoteError({str(error)!r})",
        "__reduce__": reduce,
        "__reduce_ex__": reduce,
        # These hide any property that a base has under the name of one of RemoteError's fields.
        "type_name": "",
        "traceback": "",
    }
    if not any(issubclass(base, BaseExceptionGroup) for base in bases):
        namespace["message"] = ""
    if not any(issubclass(base, RemoteError) for base in bases):
        parents = (RemoteError, *bases)
    else:
        parents = bases
    return new_class("RemoteError", parents, exec_body=lambda body: body.update(namespace))
