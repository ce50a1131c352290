"""What really ran: one byte for each call, in files that outlive the workers that write them."""

import mmap
import os
from pathlib import Path

BOOKS = ("begun", "finished", "interrupted")


def create(folder, calls):
    """Returns the value for LEDGER, by which workers find it."""
    for book in BOOKS:
        with (folder / book).open("wb") as file:
            file.truncate(calls)
    return str(folder)


def read(folder):
    return [(folder / book).read_bytes() for book in BOOKS]


def open_for_writing():
    return [_map(Path(os.environ["LEDGER"], book)) for book in BOOKS]


def _map(path):
    with path.open("r+b") as file:
        return mmap.mmap(file.fileno(), 0)
