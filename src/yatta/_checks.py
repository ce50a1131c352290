"""Checks on options. Each error names the option and what it allows."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")

MAX_MS = 10**12
# The most tasks that one worker may have in flight.
MAX_CONCURRENCY = 8000


def duration(name: str, value: object, *, zero: bool = True) -> None:
    """Require a number of milliseconds. `zero` says whether 0 is allowed."""
    allowed = f"a number of milliseconds, {'0 or more' if zero else 'above 0'}"
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be {allowed}, not {value!r}")
    if not 0 <= value <= MAX_MS or not (value or zero):
        raise ValueError(f"{name} must be {allowed} and at most {MAX_MS:.0e}, not {value!r}")


def positive_duration(name: str, value: object) -> None:
    duration(name, value, zero=False)


def count(name: str, value: object, least: int, most: int | None = None) -> None:
    """Require a whole number from `least` to `most`, inclusive."""
    allowed = f"{least} or more" if most is None else f"from {least} to {most}"
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be a whole number, {allowed}, not {value!r}")
    if value < least or (most is not None and value > most):
        raise ValueError(f"{name} must be {allowed}, not {value!r}")


def priority(name: str, value: object) -> None:
    count(name, value, -100, 100)


def megabytes(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number of megabytes, not {value!r}")
    if not 0 < value < 2**40:
        raise ValueError(f"{name} must be a number of megabytes, above 0, not {value!r}")


def flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")


def choice(name: str, value: object, allowed: Sequence[str]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")


def text(name: str, value: object, meaning: str, max_chars: int | None = None) -> None:
    """Require a printable string that is not empty. `meaning` describes it in the error."""
    if not isinstance(value, str):
        raise TypeError(f"{name} must be {meaning}, as a string, not {value!r}")
    if not value or not value.isprintable():
        raise ValueError(f"{name} must be {meaning}, printable and not empty, not {value!r}")
    if max_chars is not None and len(value) > max_chars:
        raise ValueError(f"{name} must have at most {max_chars} characters, not {len(value)}")


def several(name: str, value: Iterable[T]) -> tuple[T, ...]:
    """Return an iterable's items as a tuple. A bare string is refused, as a likely mistake."""
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a list, even of one, not a {type(value).__name__}")
    return tuple(value)


def no_others(function: str, unknown: dict[str, object], allowed: Sequence[str]) -> None:
    """Raise if `function` was given any `unknown` keyword arguments."""
    if unknown:
        raise TypeError(
            f"{function}() has no option {next(iter(unknown))!r}. It takes: {', '.join(allowed)}"
        )
