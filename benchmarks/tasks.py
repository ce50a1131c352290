"""What the workers run. It imports next to nothing, so that no pool pays for another's code."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def increment(number: int) -> int:
    return number + 1


async def as_coroutine(function: Callable[..., T], *args: object) -> T:
    return function(*args)
