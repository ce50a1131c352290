"""The cores and memory that this process may really use, given its affinity, cgroups and limits."""

from __future__ import annotations

import math
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from yatta._platform import allowed_cores

# `yatta serve` sets this to its number of members. Each has a runtime, and they share the machine's
# cores.
MEMBERS_VARIABLE = "_YATTA_MEMBERS"
# It sets this if it has an admin port, from which the stacks of running tasks can be asked for.
STACKS_VARIABLE = "_YATTA_LIVE_STACKS"


def our_cores() -> int:
    """This process's share of the usable cores, which the default worker counts are based on."""
    return max(1, usable_cores() // member_count())


def our_memory_bytes() -> int:
    """This process's share of the usable memory."""
    return usable_memory_bytes() // member_count()


def member_count() -> int:
    return int(os.environ.get(MEMBERS_VARIABLE, "1"))


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that CPU affinity and cgroup quotas allow. Tests pass a `root` of their own."""
    return max(1, min([allowed_cores(), *map(math.ceil, _quotas(root))]))


def usable_memory_bytes(root: Path = Path("/")) -> int:
    """The least of the machine's memory, the cgroups' limits, and the limit on address space."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += resource.getrlimit(resource.RLIMIT_AS)[:1]
    for v2_file in "memory.max", "memory.high":
        found = _cgroup_settings(root, "memory", [v2_file], ["memory.limit_in_bytes"])
        limits += (limit for numbers in found for limit in numbers)
    return min(each for each in limits if each > 0)


def _quotas(root: Path) -> Iterator[float]:
    """In cores."""
    v1_files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    for numbers in _cgroup_settings(root, "cpu", ["cpu.max"], v1_files):
        if len(numbers) == 2 and min(numbers) > 0:
            yield numbers[0] / numbers[1]


def _cgroup_settings(
    root: Path, controller: str, v2_files: list[str], v1_files: list[str]
) -> Iterator[list[int]]:
    """The numbers in these files, for our cgroup and for each above it that sets a limit."""
    try:
        memberships = os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines()
    except OSError:
        return
    for membership in memberships:
        if membership.count(":") < 2:
            continue
        _, controllers, name = membership.split(":", 2)
        if not controllers:
            mount, files = "sys/fs/cgroup", v2_files
        elif controller in controllers.split(","):
            mount, files = f"sys/fs/cgroup/{controller}", v1_files
        else:
            continue
        group = PurePosixPath(name.lstrip("/"))
        # Try each parent too, up to the root of the mount. In a container, the process's own cgroup
        # is mounted at the root, whatever path /proc gives for it.
        for folder in (root / mount / each for each in (group, *group.parents)):
            # Skip a cgroup that sets no limit: its file is absent, or holds "max".
            with suppress(OSError, ValueError):
                yield [int(n) for file in files for n in (folder / file).read_text().split()]
