"""Handshakes between the processes of a case: files in the working directory that they share."""

import asyncio
import os
import time
from collections.abc import Callable
from pathlib import Path

POLL_S = 0.01
START_S = 10.0  # for what needs a new process, which is slow on a busy machine
RESPONSE_S = 2.0  # the time limit for what a running pool should do at once


def put(name: str, text: object = "") -> None:
    draft = Path(f".{name}.{os.getpid()}")
    draft.write_text(str(text))
    draft.rename(name)  # so that a reader never sees half of it


def read(name: str) -> str:
    return Path(name).read_text()


def exists(name: str) -> bool:
    return Path(name).exists()


def block_until(condition: Callable[[], object], seconds: float) -> bool:
    """Whether the condition came true in time."""
    end = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > end:
            return False
        time.sleep(POLL_S)
    return True


async def until(condition: Callable[[], object], seconds: float) -> bool:
    """As `block_until`, but the loop goes on running, since some pools live on it."""
    end = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > end:
            return False
        await asyncio.sleep(POLL_S)
    return True
