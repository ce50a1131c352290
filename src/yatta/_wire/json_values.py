"""The JSON in which a job's arguments and result are stored.

Only values that come back as they went in are allowed, except that a tuple becomes a list.
"""

from __future__ import annotations

import json
from math import isfinite
from typing import Any

from yatta._errors import PayloadError

MAX_BYTES = 1 << 20
MAX_DEPTH = 100
# In place of a result that cannot be stored: this, which begins no JSON text, and then the reason.
UNSTORED = "!"

_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


class CorruptArgumentsError(PayloadError):
    """No other attempt at the job would do better."""


def arguments_from_json(text: str) -> tuple[list[Any], dict[str, Any]] | None:
    """The positional and the keyword arguments, or None if the text is corrupt."""
    try:
        args, kwargs = json.loads(text)
    except (TypeError, ValueError, RecursionError):
        return None
    return (args, kwargs) if type(args) is list and type(kwargs) is dict else None


def load_job_arguments(text: str) -> tuple[list[Any], dict[str, Any]]:
    if (arguments := arguments_from_json(text)) is None:
        raise CorruptArgumentsError("The job's stored arguments are corrupt, so it was not run.")
    return arguments


def to_json(value: object, max_bytes: int = MAX_BYTES) -> str:
    """Raises a `ValueError` that says why, for a value that cannot be stored."""
    if _check(value, max_bytes, MAX_DEPTH) >= 0:
        # A lone surrogate is not UTF-8, and this makes a JSON escape of it.
        data = _encode(value).encode(errors="backslashreplace")
        if len(data) <= max_bytes:
            return data.decode()
    raise ValueError(f"it takes more than {max_bytes} bytes as JSON")


def result_to_json(result: object, max_payload_bytes: int) -> str:
    try:
        return to_json(result, min(MAX_BYTES, max_payload_bytes - 32))  # 32 for its pickle
    except ValueError as error:
        return f"{UNSTORED}{error}"


def _check(value: object, room: int, depth: int) -> int:
    """Returns `room` less the least that the value can take. It stops once that is negative."""
    if type(value) is str:
        return room - len(value) - 2
    if type(value) is float and not isfinite(value):
        raise ValueError(f"it holds {value}, which JSON does not have")
    if value is None or type(value) in (bool, int, float):
        return room - 1
    if not depth:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep, or contains itself")
    if type(value) is dict:
        for key, each in value.items():
            if type(key) is not str:
                raise ValueError(f"it holds a dict with a key of type {type(key).__name__}")
            if (room := _check(each, room - len(key) - 3, depth - 1)) < 0:
                break
    elif type(value) is list or type(value) is tuple:
        for each in value:
            if (room := _check(each, room, depth - 1)) < 0:
                break
    else:
        raise ValueError(
            f"it holds a value of type {type(value).__name__}. Only None, bool, int, float, str, "
            "list, tuple and dict are stored, and not their subclasses"
        )
    return room - 1
