"""Watches a worker's own memory, between tasks."""

from __future__ import annotations

import os
import resource
import sys
from contextlib import suppress
from mmap import PAGESIZE

from yatta._platform import has_linux_extras
from yatta._wire import segments


class MemoryLimit:
    """Compares this process's resident memory, less its segments, with `max_worker_memory_mb`."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._statm: int | None = None
        if has_linux_extras():
            with suppress(OSError):  # /proc may not be mounted
                self._statm = os.open("/proc/self/statm", os.O_RDONLY)

    def exceeded(self) -> bool:
        if self._statm is not None:
            _, resident_pages, file_pages, _ = os.pread(self._statm, 128, 0).split(maxsplit=3)
            resident = int(resident_pages) * PAGESIZE
            if segments.live:
                resident -= min(segments.total_bytes(), int(file_pages) * PAGESIZE)
        else:  # POSIX offers only the peak size, not the current one
            unit = 1 if sys.platform == "darwin" else 1024
            resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
            resident -= segments.total_bytes()
        return resident > self._max_bytes
