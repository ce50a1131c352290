"""A subsystem whose hooks write in the file that $JOURNAL names."""

import os
from pathlib import Path


def _note(word):
    with open(os.environ["JOURNAL"], "a") as journal:
        journal.write(f"{word}\n")


def setup():
    _note("setup")
    if Path(os.environ["JOURNAL"]).with_suffix(".broken").exists():
        raise ConnectionError("the model store is down")


async def teardown():
    _note("teardown")


def pid():
    return os.getpid()


def crash():
    os._exit(1)
