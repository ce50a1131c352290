"""What the workers run. Tasks sleep, so that a worker's capacity is exact on a noisy machine."""

import asyncio
import ctypes
import itertools
import signal
import time


def work(seconds: float) -> None:
    time.sleep(seconds)


async def work_async(seconds: float) -> None:
    await asyncio.sleep(seconds)


def work_in_c(seconds: float) -> None:
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
    ctypes.CDLL(None).usleep(round(seconds * 1e6))
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def slow_setup() -> None:
    time.sleep(2)


def allocate() -> None:
    """Up to 4 GB, without returning to Python."""
    list(map(b"x".__mul__, itertools.repeat(2**22, 1000)))


def take(data: bytes) -> None:
    time.sleep(0.01)
