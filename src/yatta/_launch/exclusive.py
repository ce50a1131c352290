"""Tells when a killed worker has let go of what it held. Freeing a GPU can outlast a SIGKILL."""

from __future__ import annotations

import os
from contextlib import suppress


def has_live_member(group: int) -> bool:
    """Whether any process of this group is more than a zombie."""
    try:
        os.killpg(group, 0)
    except (ProcessLookupError, PermissionError):
        return False
    import psutil  # imported late, because every worker imports this package

    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            if os.getpgid(pid) == group:
                process = psutil.Process(pid)
                # The first thread shows as a zombie while the others are still exiting.
                if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                    return True
    return False
