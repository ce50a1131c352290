"""How many cores this process may really use. `os.cpu_count` ignores affinity and quotas."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

MEMBERS_VARIABLE = "_YATTA_MEMBERS"  # set by `yatta serve`: how many hosts share this machine


def our_cores() -> int:
    return max(1, usable_cores() // int(os.environ.get(MEMBERS_VARIABLE, "1")))


def usable_cores(root: Path = Path("/")) -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min([allowed or 1, *map(math.ceil, _quotas(root))]))


def _quotas(root: Path) -> Iterator[float]:
    """The limit of our cgroup and of each above it, in cores, under cgroup v1 and v2."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, name = membership.split(":", 2)
        if not controllers:
            mount, files = "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = PurePosixPath(name.lstrip("/"))
        # A container sees its own group at the top, whatever the name says.
        for folder in (root / mount / each for each in (group, *group.parents)):
            with suppress(OSError, ValueError):  # absent, or "max"
                words = " ".join((folder / file).read_text() for file in files).split()
                quota, period = map(int, words)
                if quota > 0:
                    yield quota / period
