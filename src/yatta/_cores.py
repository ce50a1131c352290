"""How many cores this process may really use. `os.cpu_count` ignores affinity and quotas."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

# `yatta serve` sets this to its number of members. Each has a runtime, and they share the machine's
# cores.
MEMBERS_VARIABLE = "_YATTA_MEMBERS"
# It sets this if it has an admin port, from which the stacks of running tasks can be asked for.
STACKS_VARIABLE = "_YATTA_LIVE_STACKS"


def our_cores() -> int:
    """This process's share of the usable cores, which the default worker counts are based on."""
    return max(1, usable_cores() // member_count())


def member_count() -> int:
    return int(os.environ.get(MEMBERS_VARIABLE, "1"))


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that CPU affinity and cgroup quotas allow. Tests pass a `root` of their own."""
    try:
        allowed = len(os.sched_getaffinity(0))
    except (AttributeError, OSError):  # macOS has no such call, and a sandbox may refuse it
        allowed = os.cpu_count() or 1
    return max(1, min([allowed, *map(math.ceil, _quotas(root))]))


def _quotas(root: Path) -> Iterator[float]:
    """The limit of our cgroup and of each above it, in cores, under cgroup v1 and v2."""
    try:
        memberships = os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines()
    except OSError:
        return
    for membership in memberships:
        if membership.count(":") < 2:
            continue
        _, controllers, name = membership.split(":", 2)
        if not controllers:
            mount, files = "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = PurePosixPath(name.lstrip("/"))
        # Try each parent too, up to the root of the mount. In a container, the process's own cgroup
        # is mounted at the root, whatever path /proc gives for it.
        for folder in (root / mount / each for each in (group, *group.parents)):
            # Skip a cgroup that sets no limit: its file is absent, or holds "max".
            with suppress(OSError, ValueError):
                words = " ".join((folder / file).read_text() for file in files).split()
                quota, period = map(int, words)
                if quota > 0 and period > 0:
                    yield quota / period
