"""Arguments and results, and the explanation when one cannot cross."""

from __future__ import annotations

import pickle
from typing import Any

from yatta._errors import PayloadError

PROTOCOL = 5
_ADVICE = "Pass plain data, or objects whose classes can be imported by name."


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {text_of(error)}"


def text_of(error: BaseException) -> str:
    try:
        return str(error)
    except BaseException:
        return "<its __str__ failed>"


def cannot_cross(what: str, step: str, error: BaseException) -> PayloadError:
    failure = PayloadError(f"{what} could not be {step}: {describe(error)}. {_ADVICE}")
    failure.__cause__ = error
    return failure


def too_large(what: str, size: int, limit: int) -> PayloadError:
    return PayloadError(
        f"{what} came to {size} bytes, and max_payload_bytes is {limit}. "
        "Raise the limit, or pass the name of a file instead."
    )


def blame_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """Name the argument that cannot be pickled. Only a call that has failed pays for this."""
    for label, value in (*enumerate(args, 1), *kwargs.items()):
        if not can_pickle(value):
            return f"Argument {label!r} ({type(value).__name__})"
    return "The arguments"


def can_pickle(value: Any) -> bool:
    try:
        pickle.dumps(value, PROTOCOL)
    except Exception:
        return False
    return True
