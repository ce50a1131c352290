"""What the workers run. A task announces that it has begun with a mark that holds a process id."""

import os
import resource
import signal
import subprocess
import threading
from collections.abc import Callable
from typing import Any

from benchmarks.faults import marks

SETUP_MESSAGE = "the model file is missing"


class QuotaError(Exception):
    """Pickle rebuilds an exception from its `args`, which here are one too few."""

    def __init__(self, user: str, limit: int) -> None:
        super().__init__(f"{user} is over {limit}")


class Trailer:
    """Placed last in a result, it announces that the rest has been pickled."""

    def __reduce__(self) -> tuple[type[int], tuple[()]]:
        marks.put("pickled")
        return int, ()


def announce(name: str) -> None:
    marks.put(name, os.getpid())


def hold(name: str) -> None:
    announce(name)
    marks.block_until(lambda: marks.exists(f"{name}.release"), 60)


def spin(name: str) -> None:
    announce(name)
    while True:
        pass


def spin_in_c(name: str) -> None:
    announce(name)
    sum(range(10**12))


def wait_for_child(name: str) -> None:
    child = subprocess.Popen(["sleep", "60"])
    marks.put(name, child.pid)
    child.wait()


def exceed_quota() -> None:
    raise QuotaError("ada", 3)


def return_lock() -> object:
    return threading.Lock()  # not a lambda, which cloudpickle could send


def return_200_mb(name: str) -> tuple[bytes, Trailer]:
    hold(name)
    # A write to a file never blocks for the watchdog to catch, so the kernel kills it half way.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000_000, 100_000_000))
    return bytes(200_000_000), Trailer()


def broken_setup() -> None:
    with open("attempts", "a") as attempts:
        attempts.write(".")
    raise RuntimeError(SETUP_MESSAGE)


def after_setup(setup: Callable[[], None], function: Callable[..., Any], *args: object) -> Any:
    setup()
    return function(*args)


async def as_coroutine(function: Callable[..., Any], *args: object) -> Any:
    return function(*args)
