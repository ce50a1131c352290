"""What a job knows of its enqueuer: its context variables, by name, and its span."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from yatta._wire.json_values import arguments_from_json, arguments_to_json, to_json

_MAX_VALUE_BYTES = 4_096


def store_context(variables: Iterable[ContextVar[Any]]) -> str | None:
    """It is stored as arguments are. A variable that would not come back as it is, is left out."""
    values: dict[str, object] = {}
    for variable in variables:
        with suppress(LookupError, ValueError):
            to_json(value := variable.get(), "value", _MAX_VALUE_BYTES, is_exact=True)
            values[variable.name] = value
    headers: dict[str, str] = {}
    # Without that import there can be no span.
    if "opentelemetry.trace" in sys.modules:
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(headers)
    return arguments_to_json([headers], values) if values or headers else None


def load_context(text: str) -> tuple[dict[str, object] | None, dict[str, str] | None]:
    """The variables, and the span's W3C headers."""
    match arguments_from_json(text):
        case [dict(headers)], values:
            return values, {name: str(value) for name, value in headers.items()}
    return None, None
