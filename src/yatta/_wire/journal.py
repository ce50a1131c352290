"""The journal: where a one-task worker keeps small results until it sends several in one frame.

A write to a pipe costs more than a trivial task, and may wake the host. So between tasks that came
in one frame, the worker appends each result to a part of its control file, which it has mapped into
memory. The journal outlives the worker, and the host reads it if the worker dies or its next task
is slow: see _launch/journal.py.

The first byte says whether the worker keeps a journal. Entries follow, each marshalled by itself.
The body of a RESULTS frame is a copy of them.
"""

from __future__ import annotations

import marshal
import mmap
import os
from contextlib import suppress

OFFSET = 1 << 16  # in the control file; a multiple of every page size
SIZE = 1 << 16
MAX_RESULT_BYTES = 1 << 13
IN_USE = b"\1"
# This version of the format has no references between objects, so entries can be joined.
VERSION = 2

# A task's id, when it began, how long it ran, and its result: a scalar as it is, or else a pickle.
Entry = tuple[int, float, float, object]


def reserve(control_file: int) -> bool:
    """In the host: make room for a journal, unless a limit on files or a full disk forbids it.

    The pages are written, since a store into a hole in a full file system would kill the worker.
    """
    with suppress(OSError):
        if os.pwrite(control_file, bytes(SIZE), OFFSET) == SIZE:
            return True
    os.ftruncate(control_file, 0)
    return False


def create(control_file: int) -> mmap.mmap | None:
    if os.fstat(control_file).st_size < OFFSET + SIZE:
        return None
    journal = mmap.mmap(control_file, SIZE, offset=OFFSET)
    journal.write(IN_USE)
    return journal


def decode(body: bytes, count: int) -> list[Entry]:
    """The first `count` entries. Whatever follows them is ignored."""
    list_header = marshal.dumps([None] * count, VERSION)[:-count]
    entries: list[Entry] = marshal.loads(list_header + body)
    return entries
