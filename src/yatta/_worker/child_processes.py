"""Finds and kills the processes that a stopped task left in its worker's process group."""

from __future__ import annotations

import os
import signal
import subprocess
import time
from contextlib import suppress
from io import FileIO
from pathlib import Path

from yatta._platform import has_linux_extras

# A task that was quicker than this cannot have started a process.
QUICKEST_SPAWN_S = 100e-6


class ChildProcesses:
    """Tells elders, which `setup` or an earlier task started, from the current task's processes.

    Linux shows the last pid that it gave out, so there a mark is cheap enough to follow every task.
    Elsewhere a mark lists the group, and only a mount makes one.
    """

    def __init__(self) -> None:
        self._loadavg = FileIO("/proc/loadavg") if has_linux_extras() else None
        self._ticks_per_s = os.sysconf("SC_CLK_TCK")
        self._elders: set[int] = set()
        self._mark = 0.0, b""
        self.mark_mount()

    def close(self) -> None:
        if self._loadavg is not None:
            self._loadavg.close()

    def mark_mount(self) -> None:
        if self._loadavg is None:
            self._elders = set(_group_from_ps())
        self.mark_task()

    def mark_task(self) -> None:
        if self._loadavg is not None:
            last_pid = os.pread(self._loadavg.fileno(), 128, 0)
            self._mark = time.clock_gettime(time.CLOCK_BOOTTIME), last_pid

    def kill_newcomers(self) -> None:
        me, killed = os.getpid(), set[int]()
        for _ in range(10):  # one may fork while another is being killed
            parents, elders = self._census()
            doomed = {pid for pid in parents if not _descends(pid, elders - {me}, parents)}
            doomed -= {me, *killed}
            if not doomed:
                return
            killed |= doomed
            for pid in doomed:
                with suppress(ProcessLookupError, PermissionError, ChildProcessError):
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)

    def _census(self) -> tuple[dict[int, int], set[int]]:
        """The parent of each member of the group, and which members are elders."""
        if self._loadavg is None:
            return _group_from_ps(), self._elders
        seconds, loadavg = self._mark
        mark = int(seconds * self._ticks_per_s), int(loadavg.split()[-1])
        group, parents, elders = os.getpgrp(), {}, set()
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(OSError):
                if os.getpgid(pid) == group:
                    stat = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
                    parents[pid] = int(stat[1])
                    if (int(stat[19]), pid) <= mark:  # start times are coarse, and pids wrap
                        elders.add(pid)
        return parents, elders


def _descends(pid: int, ancestors: set[int], parents: dict[int, int]) -> bool:
    while pid in parents and pid not in ancestors:
        pid = parents[pid]
    return pid in parents


def _group_from_ps() -> dict[int, int]:
    command = ["/bin/ps", "-A", "-o", "pid=", "-o", "ppid=", "-o", "pgid="]
    listing = subprocess.check_output(command, start_new_session=True)
    rows = (map(int, line.split()) for line in listing.splitlines())
    return {pid: parent for pid, parent, group in rows if group == os.getpgrp()}
