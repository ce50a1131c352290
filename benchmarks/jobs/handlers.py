"""The jobs. Every hundredth logs when it began, so nothing has to poll the database."""

import asyncio
import os
from time import monotonic, sleep

LOGGED_EVERY = 100
NAP_S = 0.1
NAPS_AT_ONCE = 10  # on each host
LIMITED_NAPS = 20  # on all hosts


def log(event: str, number: float) -> None:
    with open(os.environ["BENCHMARK_LOG"], "a") as file:
        file.write(f"{event} {number} {monotonic()}\n")


def trivial(number: int) -> None:
    if not number % LOGGED_EVERY:
        log("began", number)


async def nap(number: int) -> None:
    trivial(number)
    await asyncio.sleep(NAP_S)


def slow(number: int) -> None:
    log("slow", number)
    sleep(0.03)


def same(number: int) -> int:
    return number
