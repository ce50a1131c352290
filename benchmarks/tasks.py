"""What the workers run. It imports next to nothing, so that no pool pays for another's code."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


def pid() -> int:
    return os.getpid()


def increment(number: int) -> int:
    return number + 1


async def increment_async(number: int) -> int:
    return number + 1


def echo(value: T) -> T:
    return value


def second_of(shared: Any) -> float:
    return float(shared.value[1])


def sum_of(shared: Any) -> float:
    return float(shared.value.sum())


def burn(seconds: float) -> None:
    until = time.process_time() + seconds
    while time.process_time() < until:
        pass


def segfault() -> None:
    os.kill(os.getpid(), signal.SIGSEGV)


def count(stop: int) -> Iterator[int]:
    yield from range(stop)


def use_numpy() -> int:
    import numpy

    numpy.ones(10).sum()
    return os.getpid()


async def as_coroutine(function: Callable[..., T], *args: object) -> T:
    return function(*args)
