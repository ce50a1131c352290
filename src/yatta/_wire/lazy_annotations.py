"""From Python 3.14 annotations are computed on demand, and may name what does not exist.

A copy gets them computed, with a `ForwardRef` for each name that only a type checker knows.
"""

from __future__ import annotations

import sys
from types import FunctionType
from typing import Any

if sys.version_info >= (3, 14):

    def of_class(kind: type) -> dict[str, Any]:
        """The attributes that give a copy this class's annotations."""
        found = _compute(kind) if vars(kind).get("__annotate_func__") else None
        return {"__annotations__": found} if found else {}

    def readable(function: FunctionType) -> FunctionType:
        """The function, or if reading its `__annotations__` raises, an equal one that has them."""
        try:
            function.__annotations__  # noqa: B018
        except Exception:
            equal = FunctionType(
                function.__code__, function.__globals__, closure=function.__closure__
            )
            for name in "name", "qualname", "module", "doc", "defaults", "kwdefaults", "dict":
                setattr(equal, f"__{name}__", getattr(function, f"__{name}__"))
            equal.__annotations__ = _compute(function)
            return equal
        return function

    def reduce_reference(value: Any) -> Any:
        """A `ForwardRef` holds the whole namespace that it came from, so only its text crosses."""
        library = sys.modules.get("annotationlib")
        if library is None or type(value) is not library.ForwardRef:
            return NotImplemented
        return library.ForwardRef, (value.__forward_arg__,)

    def _compute(definition: Any) -> dict[str, Any]:
        from annotationlib import Format, get_annotations

        try:
            return get_annotations(definition, format=Format.FORWARDREF)
        except Exception:
            return get_annotations(definition, format=Format.STRING)

else:

    def of_class(kind: type) -> dict[str, Any]:
        return {}

    def readable(function: FunctionType) -> FunctionType:
        return function

    def reduce_reference(value: Any) -> Any:
        return NotImplemented
