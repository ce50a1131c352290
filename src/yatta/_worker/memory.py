"""Watches a worker's own memory, between tasks."""

from __future__ import annotations

import os
from contextlib import suppress
from mmap import PAGESIZE

from yatta._platform import peak_resident_bytes, proc
from yatta._wire import segments, spare_files


class MemoryLimit:
    """Compares this process's resident memory, less what it shares, with `max_worker_memory_mb`."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._statm: int | None = None
        with suppress(OSError):
            self._statm = os.open(proc("self/statm"), os.O_RDONLY)

    def exceeded(self) -> bool:
        if self._statm is not None:
            _, resident_pages, file_pages, _ = os.pread(self._statm, 128, 0).split(maxsplit=3)
            resident = int(resident_pages) * PAGESIZE
            shared_bytes = segments.total_bytes() + spare_files.mapped_bytes()
            resident -= min(shared_bytes, int(file_pages) * PAGESIZE)
        else:  # POSIX offers only the peak size, not the current one
            resident = peak_resident_bytes() - segments.total_bytes()
        return resident > self._max_bytes
