"""Finds and kills the processes that a stopped task left in its worker's process group."""

from __future__ import annotations

import os
import resource
import signal
import sys
import threading
import time
from contextlib import suppress
from io import FileIO

from yatta._platform import has_proc, proc
from yatta._threads import green

# A task that was quicker than this cannot have started a process, so it needs no checkpoint.
MIN_SPAWN_S = 100e-6

# Positions among the fields of /proc/<pid>/stat that follow the command's name.
_STAT_PARENT_PID = 1
_STAT_START_TIME = 19


class ChildProcesses:
    """Tells the current task's processes from those that `setup` or an earlier task started.

    A checkpoint records which processes exist so far, and those are never killed. Linux shows the
    last pid that it gave out, in /proc/loadavg, so there a checkpoint is cheap enough to follow
    every task. Where that file is hidden, a new thread's id serves instead. Off Linux it has to
    list the process group with `ps`, so only a mount makes one.
    """

    def __init__(self) -> None:
        self._has_proc = has_proc()
        self._loadavg = _open_loadavg()
        self._ticks_per_s = os.sysconf("SC_CLK_TCK")
        self._older_pids: set[int] = set()  # the checkpoint off Linux: the group's pids
        # The checkpoint on Linux: the time, and text whose last word is the last pid.
        self._checkpoint = 0.0, b"0"
        self._reaped_faults = 0  # the page faults of the children that had been reaped by then
        self.checkpoint_after_mount()

    def close(self) -> None:
        if self._loadavg is not None:
            self._loadavg.close()

    def checkpoint_after_mount(self) -> None:
        if not self._has_proc:
            self._older_pids = set(_group_from_ps())
        self.checkpoint_after_task()

    def checkpoint_after_task(self) -> None:
        if self._loadavg is not None:
            loadavg = os.pread(self._loadavg.fileno(), 128, 0)
            self._checkpoint = time.clock_gettime(time.CLOCK_BOOTTIME), loadavg
        elif self._has_proc and self._may_have_forked():
            self._checkpoint = time.clock_gettime(time.CLOCK_BOOTTIME), b"%d" % _next_pid()

    def _may_have_forked(self) -> bool:
        """Whether this process has a child, or has reaped one since this was last asked."""
        before = self._reaped_faults
        self._reaped_faults = resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return self._reaped_faults != before
        return True

    def kill_since_checkpoint(self) -> None:
        """Kill the processes newer than the checkpoint, unless an older child started them."""
        me, killed = os.getpid(), set[int]()
        # This takes several rounds, because one process may fork while another is being killed.
        for _ in range(10):
            parents, older = self._list_group()
            to_kill = {pid for pid in parents if not _descends_from(pid, older - {me}, parents)}
            to_kill -= {me, *killed}
            if not to_kill:
                return
            killed |= to_kill
            for pid in to_kill:
                with suppress(ProcessLookupError, PermissionError, ChildProcessError):
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)

    def _list_group(self) -> tuple[dict[int, int], set[int]]:
        """Return the parent of each process in the group, and which predate the checkpoint."""
        if not self._has_proc:
            return _group_from_ps(), self._older_pids
        seconds, loadavg = self._checkpoint
        checkpoint = int(seconds * self._ticks_per_s), int(loadavg.split()[-1])
        group, parents, older = os.getpgrp(), {}, set()
        for pid in map(int, filter(str.isdigit, os.listdir(proc()))):
            with suppress(OSError):
                if os.getpgid(pid) == group:
                    stat = proc(f"{pid}/stat").read_bytes().rpartition(b")")[2].split()
                    parents[pid] = int(stat[_STAT_PARENT_PID])
                    # Start times are coarse and pids wrap around, so neither is enough alone.
                    if (int(stat[_STAT_START_TIME]), pid) <= checkpoint:
                        older.add(pid)
        return parents, older


def _open_loadavg() -> FileIO | None:
    """Open /proc/loadavg, unless it is hidden, as by systemd, or is a sandbox's imitation."""
    with suppress(OSError):
        file = FileIO(proc("loadavg"))
        if file.read(128).rpartition(b" ")[2].strip(b"0\n"):
            return file
        file.close()
    return None


def _next_pid() -> int:
    """A number above the pid of every recent process. Threads' ids come from the same counter."""
    thread = threading.Thread()
    with suppress(RuntimeError):  # no more threads are allowed
        thread.start()
        thread.join()
    return thread.native_id or sys.maxsize


def _descends_from(pid: int, ancestors: set[int], parents: dict[int, int]) -> bool:
    """Whether `pid` is one of `ancestors`, or descends from one within the process group."""
    while pid in parents and pid not in ancestors:
        pid = parents[pid]
    return pid in parents


def _group_from_ps() -> dict[int, int]:
    """Map each pid in this process group to its parent's."""
    command = ["/bin/ps", "-A", "-o", "pid=", "-o", "ppid=", "-o", "pgid="]
    subprocess = green.unpatched_subprocess()  # an inline worker is not on the main thread
    try:
        listing = subprocess.check_output(command, start_new_session=True)
    except (OSError, subprocess.CalledProcessError):
        return {}  # the group is still killed when the worker ends
    rows = (map(int, line.split()) for line in listing.splitlines())
    return {pid: parent for pid, parent, group in rows if group == os.getpgrp()}
