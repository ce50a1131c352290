"""Carries `ContextVar`s to handlers. One cannot be pickled, so each goes by its module and name."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Sequence
from contextvars import Context, ContextVar
from types import ModuleType
from typing import Any

from yatta._wire import values


class CarriedContext:
    def __init__(self, variables: Sequence[ContextVar[Any]]) -> None:
        self._homes = {variable: _home_of(variable) for variable in variables}

    def pack(self, context: Context) -> bytes | None:
        held = [(*home, context[each]) for each, home in self._homes.items() if each in context]
        try:
            return pickle.dumps(held, values.PROTOCOL) if held else None
        except Exception as error:
            names = [name for _, name, value in held if not values.can_pickle(value)]
            what = f"The context variable {', '.join(names)}"
            raise values.cannot_cross(what, "pickled", error) from error


def _home_of(variable: ContextVar[Any]) -> tuple[str, str]:
    # A module moves to the end of `sys.modules` when its import ends, so the one that defines the
    # variable comes before those that import it. Only the script is there from the start.
    modules = [item for item in list(sys.modules.items()) if isinstance(item[1], ModuleType)]
    script = sys.modules["__main__"]
    for module_name, module in sorted(modules, key=lambda item: item[1] is script):
        # Not `vars`, which would wake a lazy module.
        for name, value in list(object.__getattribute__(module, "__dict__").items()):
            if value is variable:
                return module_name, name
    raise ValueError(
        f"context holds the ContextVar {variable.name!r}, which no module has at its top level. "
        "Define it there, so that workers can import it."
    )
