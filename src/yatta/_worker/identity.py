"""Has `multiprocessing` see a worker as it sees the processes that it starts itself."""

from __future__ import annotations

import os
import sys
from multiprocessing import process
from typing import Any

from yatta._wire.specs import Lineage


def assume(lineage: Lineage, parent_death_fd: int) -> None:
    """Set what `current_process()` and `parent_process()` say. The parent is the host."""
    state: Any = process
    current = state.current_process()
    current.name, current._identity = f"YattaProcess-{lineage.number}", (lineage.number,)
    current._parent_pid = lineage.host_pid
    parent = state._ParentProcess(lineage.host_name, lineage.host_pid, parent_death_fd)
    state._parent_process = parent


def share_resource_tracker(descriptor: int) -> None:
    """Report shared memory and semaphores to the host's tracker, as a spawned process does."""
    from multiprocessing import resource_tracker  # imported late, because few programs have one

    resource_tracker._resource_tracker._fd = descriptor  # type: ignore[attr-defined]


def fork_with_resource_tracker() -> int:
    """`os.fork`, after which newer Pythons close the tracker's pipe unless it is hidden."""
    trackers = sys.modules.get("multiprocessing.resource_tracker")
    if trackers is None:
        return os.fork()
    tracker = trackers._resource_tracker
    descriptor, tracker._fd = tracker._fd, None
    try:
        return os.fork()
    finally:
        tracker._fd = descriptor
