"""Watches a worker's own memory, between tasks."""

from __future__ import annotations

import os
import resource
import sys
from mmap import PAGESIZE

from yatta._platform import has_linux_extras


class MemoryLimit:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._statm = os.open("/proc/self/statm", os.O_RDONLY) if has_linux_extras() else None

    def passed(self) -> bool:
        if self._statm is not None:
            resident = int(os.pread(self._statm, 128, 0).split()[1]) * PAGESIZE
        else:  # POSIX offers only the peak
            unit = 1 if sys.platform == "darwin" else 1024
            resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        return resident > self._max_bytes
