"""Carries `ContextVar`s to handlers. One cannot be pickled, so each goes by its module and name."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextvars import Context, ContextVar
from types import ModuleType
from typing import Any

from yatta._wire import by_value, values


class CarriedContext:
    def __init__(self, variables: Sequence[ContextVar[Any]]) -> None:
        self._locations = {variable: _locate(variable) for variable in variables}

    def restore(self, values: dict[str, object]) -> Context:
        context = Context()
        for variable in self._locations:
            if variable.name in values:
                context.run(variable.set, values[variable.name])
        return context

    def pack(self, context: Context) -> bytes | None:
        held = [
            (*where, context[each]) for each, where in self._locations.items() if each in context
        ]
        try:
            return by_value.dumps(held) if held else None
        except Exception as error:
            names = [name for _, name, value in held if not _can_pickle(value)]
            what = f"The context variable {', '.join(names)}"
            raise values.cannot_cross(what, "pickled", error) from error


def _can_pickle(value: object) -> bool:
    try:
        by_value.dumps(value)
    except Exception:
        return False
    return True


def _locate(variable: ContextVar[Any]) -> tuple[str, str]:
    """The module that defines the variable, and its name there."""
    # A module moves to the end of `sys.modules` when its import ends, so the one that defines the
    # variable comes before those that import it. The script is the exception, so it is tried last.
    script = sys.modules["__main__"]
    modules = {
        name: each for name, each in sys.modules.copy().items() if isinstance(each, ModuleType)
    }
    for module_name in sorted(modules, key=lambda name: modules[name] is script):
        # `vars` would make a lazily loaded module load.
        for name, value in list(object.__getattribute__(modules[module_name], "__dict__").items()):
            if value is variable:
                return module_name, name
    raise ValueError(
        f"context holds the ContextVar {variable.name!r}, which no module has at its top level. "
        "Define it there, so that workers can import it."
    )
